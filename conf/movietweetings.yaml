# The best of 200 trials of `freshfeed tune` for MovieTweetings, validated on July 2013.
vectors:
  als:
    method: als
    size: 32
lists:
  rp3beta:
    method: rp3beta
    normalize: false
    alpha: 1.161
    beta: 0.45
    k: 50
  content:
    method: built
    k: 30
    weight: 0.0
    power: 7.08
  usercf:
    method: usercf
    alpha: 0.5
    beta: 0.5
    weight: 0.0
  als_taste:
    method: taste
    vector: als
    weight: 0.089
recommend:
  popular: 25.456
