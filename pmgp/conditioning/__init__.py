"""GP regression at fixed hyperparameters, for any solver: evidence, predictions and draws."""
