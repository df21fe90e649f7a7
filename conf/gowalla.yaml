# The best of 80 trials of `freshfeed tune` for Gowalla, validated on a tenth of the training pairs.
vectors:
  als:
    method: als
    size: 128
lists:
  rp3beta:
    method: rp3beta
    normalize: true
    alpha: 0.774
    beta: 0.659
  als:
    method: built
    candidates:
    - als
    ranker: sources
    relevant_share: null
    power: 7.525
    normalize: true
    weight: 0.763
  usercf:
    method: usercf
    alpha: 0.5
    beta: 0.5
    weight: 0.769
  als_taste:
    method: taste
    vector: als
    weight: 0.418
recommend:
  popular: 2.542
