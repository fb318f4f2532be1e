"""Plain models: functions with type hints, made into a TritonPythonModel. They need pydantic."""
