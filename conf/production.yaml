# A site of about 100 million events a day, on a cluster. docs/cluster.md goes through it, and docs/sizing.md scales it.
# Secrets come from the environment of the drivers and the API. Executors need none of them.
#   FRESHFEED_REDIS__URL                        rediss://freshfeed:PASSWORD@redis.example.com:6380/0
#   FRESHFEED_KAFKA__CLIENT__SASL_PASSWORD
#   FRESHFEED_LAKE__STORAGE__ACCESS_KEY_ID      unless the machines have a role
#   FRESHFEED_LAKE__STORAGE__SECRET_ACCESS_KEY
#   FRESHFEED_SERVE__API_KEY
#   FRESHFEED_SERVE__ADMIN_KEY                  else each host generates its own

lake:
  url: s3://example-bucket/freshfeed
  storage:
    region: eu-west-1
    # endpoint: https://storage.example.com   # for a store that is not Amazon's

kafka:
  servers: kafka-1.example.com:9093,kafka-2.example.com:9093,kafka-3.example.com:9093
  partitions: 16
  client:
    security.protocol: SASL_SSL
    sasl.mechanism: SCRAM-SHA-512
    sasl.username: freshfeed
    # ssl.ca.location: /etc/freshfeed/ca.pem

mlflow:
  url: https://mlflow.example.com

feedback:
  window_days: 30   # else each night reads the whole log
  min_rating: 4     # of five stars; else each night looks for the scale

blocks:
  max_history: 200   # the shuffle of the counted lists grows with its square

samples:
  log_share: 0.1   # served features are the largest table

stream:
  shards: 64   # at least the stream's cores. A change rebuilds the live state

serve:
  host: 0.0.0.0
  workers: 4

spark:
  conf:
    spark.databricks.delta.snapshotPartitions: "4"   # Delta reads even the smallest table's log with 50 tasks
