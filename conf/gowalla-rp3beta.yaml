# RP3beta as published for Gowalla: 777 neighbours per row, rows normalised, then 777 per column, and no caps.
lists:
  rp3beta: {method: rp3beta, alpha: 0.566, beta: 0.001, k: 777, normalize: true, max_inbound: 777}
blocks:
  max_history: 1000
recommend:
  anchors: 1000
