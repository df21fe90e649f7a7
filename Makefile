BIN := .venv/bin
# Read by the shell, so that a file name may hold spaces and quotes.
export EVENTS ITEMS

.PHONY: demo test test-timed test-patient test-long lint check setup

demo: setup
	@$(BIN)/freshfeed --home .freshfeed demo $${EVENTS:+--events "$$EVENTS"} $${ITEMS:+--items "$$ITEMS"} $(OPTIONS)

test: setup .venv/dev.done .venv-airflow/done
	@scripts/setup.sh browser
	@$(MAKE) --no-print-directory --keep-going -j2 test-timed test-patient

# Much of these is waiting for servers, so the others fill the cores meanwhile.
test-timed:
	$(BIN)/python -m pytest -m 'not patient and not long'

test-patient:
	nice $(BIN)/python -m pytest -m 'patient and not long' -p no:cacheprovider

test-long: setup .venv/dev.done .venv-airflow/done
	@scripts/setup.sh s3
	$(BIN)/python -m pytest -m long

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

setup: .venv/base.done
	@scripts/setup.sh programs
	@$(BIN)/freshfeed jars >/dev/null

.venv/base.done: pyproject.toml
	@scripts/setup.sh python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	@touch $@

.venv/dev.done: .venv/base.done
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	@touch $@

# Apart, since Airflow's pyspark-client would overwrite pyspark.
.venv-airflow/done: airflow_dags/requirements.txt | .venv/base.done
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-airflow
	$(BIN)/uv pip install --quiet --python .venv-airflow/bin/python --requirement $<
	@touch $@
