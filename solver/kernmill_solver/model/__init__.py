"""The trained model: prediction, description and the model file."""
