# A video site on its own Redis. docs/configuration.md has every key.
feedback:
  weights: {add_to_playlist: 4}
  window_days: 180
  min_rating: 4
lists:
  rp3beta: {method: rp3beta, normalize: true}
  watched_together: {method: min, k: 50, shrink: 10, weight: 0}
popular:
  group_by: [country, age_group]
recommend:
  top_n: 20
redis:
  prefix: "feed:"  # set the URL, with its password, in FRESHFEED_REDIS__URL
