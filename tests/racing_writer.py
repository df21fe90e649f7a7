"""A driver that appends a row again and again, from the moment that the other driver is ready too."""

import sys
import time
from pathlib import Path

from freshfeed.batch.session import submitted_session
from freshfeed.config import load_settings
from freshfeed.lake import QUARANTINE, Lake

name, rounds, meeting = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
settings = load_settings()
lake = Lake(submitted_session(settings, name, {}), settings)
lake.read(QUARANTINE).count()
(meeting / name).touch()
while len(list(meeting.iterdir())) < 2:
    time.sleep(0.05)
for at in range(rounds):
    lake.append(QUARANTINE, lake.spark.range(1).selectExpr(f"'{name}' AS source", f"'{at}' AS record"))
