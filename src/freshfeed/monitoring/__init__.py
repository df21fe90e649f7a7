"""Whether features, predictions and tracking are as on earlier days: arrays and counts in, a report out."""
