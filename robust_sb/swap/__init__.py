"""How a stock module becomes a robust one, and how lengths reach it."""
