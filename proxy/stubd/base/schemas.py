"""Triton's protobuf messages. Their generated classes carry no types, hence `Any`."""

from typing import Any, TypeAlias

from tritonclient.grpc import model_config_pb2, service_pb2

config_pb: Any = model_config_pb2
service_pb: Any = service_pb2

Message: TypeAlias = Any
ModelConfig: TypeAlias = Any
