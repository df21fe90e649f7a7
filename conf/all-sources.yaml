# Every kind of list and source, as a start for `freshfeed tune`. The GRU needs `pip install 'freshfeed[deep]'`.
vectors:
  als: {method: als, size: 128}
  word2vec: {method: word2vec}
  gru: {method: gru}
lists:
  rp3beta: {method: rp3beta, normalize: true}
  content: {method: built, k: 30, weight: 0}
  fresh: {method: built, k: 15, weight: 0, among: {max_age_hours: 72}, ranker: relevance}
  als: {method: built, candidates: [als], ranker: sources, relevant_share: null, power: 4, normalize: true, weight: 0}
  word2vec: {method: built, candidates: [word2vec], ranker: sources, relevant_share: null, power: 4, normalize: true, weight: 0}
  usercf: {method: usercf, alpha: 0.5, beta: 0.5, weight: 0}
  als_taste: {method: taste, vector: als, weight: 0}
  gru_taste: {method: taste, vector: gru, weight: 0}
stream:
  lists:
    mf: {method: mf}
feed:
  sources:
    als: {kind: lists, name: als, quota: 30, weight: 0.2}
    word2vec: {kind: lists, name: word2vec, quota: 30, weight: 0.2}
    usercf: {kind: lists, name: usercf, quota: 30, weight: 0.2}
    als_taste: {kind: lists, name: als_taste, quota: 30, weight: 0.2}
    queries: {kind: queries, name: word2vec, quota: 30, weight: 0.5}
    gru: {kind: sequence, quota: 30, weight: 0.2}
    mf: {kind: live, quota: 30, weight: 0.2}
