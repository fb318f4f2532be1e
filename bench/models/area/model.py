def predict(width: float, height: float = 2.0) -> float:
    return width * height
