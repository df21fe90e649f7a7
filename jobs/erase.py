"""spark-submit launcher: erase the people who were forgotten, as far as it is due."""

from freshfeed.batch.erase import erase
from freshfeed.batch.launcher import parser_of, session

if __name__ == "__main__":
    parser = parser_of("Erase from Freshfeed's tables and topics the people who were forgotten.")
    parser.add_argument("--now", action="store_true", help="finish all; older versions that held them are lost")
    given = parser.parse_args()
    with session("erase", given) as (spark, settings):
        print(erase(spark, settings, now=given.now))
