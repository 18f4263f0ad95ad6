"""What we rely on inside torch and SpeechBrain, and the import paths of earlier releases."""
