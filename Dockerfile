# One image for the API, the `freshfeed` command, and Spark's drivers and standalone workers. See docs/cluster.md.
FROM python:3.11-slim-bookworm

# Spark's scripts call `ps`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends default-jre-headless libgomp1 procps tini \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/freshfeed
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv env && env/bin/pip install --no-cache-dir . && rm -r src
ENV PATH=/opt/freshfeed/env/bin:$PATH PYSPARK_PYTHON=/opt/freshfeed/env/bin/python \
    FRESHFEED_JARS__FOLDER=/opt/freshfeed/jars FRESHFEED_HOME=/var/lib/freshfeed

# The jars for S3 go among Spark's own, so that no job ships 690 MB to each executor.
RUN FRESHFEED_LAKE__URL=s3://bucket freshfeed jars >/dev/null \
    && mv jars/hadoop-aws-*.jar jars/bundle-*.jar jars/analyticsaccelerator-*.jar env/lib/python3.11/site-packages/pyspark/jars/

COPY jobs jobs
COPY streaming streaming
COPY conf conf

RUN useradd --create-home --home-dir /var/lib/freshfeed --uid 10001 freshfeed
USER 10001
# Spark writes into the working folder.
WORKDIR /var/lib/freshfeed
ENV SPARK_WORKER_DIR=/var/lib/freshfeed/work

EXPOSE 8000
ENTRYPOINT ["tini", "--"]
CMD ["freshfeed", "serve", "--host", "0.0.0.0"]
