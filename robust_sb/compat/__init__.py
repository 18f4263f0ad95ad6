"""What we rely on inside torch and SpeechBrain, and the data of earlier releases."""
