"""Score the default lists, RP3beta with its published settings, and a tuned blend on Gowalla's fixed split."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

CONF = Path(__file__).parents[1] / "conf"
OPTIONS = {
    "Default settings": [],
    "RP3beta as published": ["--config", CONF / "gowalla-rp3beta.yaml"],
    "Tuned": ["--config", CONF / "gowalla.yaml"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds gowalla/")
    gowalla = parser.parse_args().data / "gowalla"
    evaluate = [Path(sys.executable).parent / "freshfeed", "evaluate", "-k", "20"]
    evaluate += ["--train", gowalla / "train.csv.gz", "--test", gowalla / "test.csv.gz"]
    for title, options in OPTIONS.items():
        start = time.perf_counter()
        table = subprocess.run([*evaluate, *options], check=True, stdout=subprocess.PIPE, text=True).stdout
        print(f"{title}, in {time.perf_counter() - start:.0f} s\n{table}", flush=True)


if __name__ == "__main__":
    main()
