"""The protobuf messages of `inference.GRPCInferenceService`, with the fields that are used.

They are built in a private descriptor pool instead of generated: generated code would pin a
protobuf release, and would conflict with the same names in tritonclient and kserve.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_MODEL_REFERENCE = {1: "string name", 2: "string version"}
_TENSOR = {1: "string name", 2: "string datatype", 3: "repeated int64 shape"}
_MODEL_INFER = {1: "string model_name", 2: "string model_version", 3: "string id"}

_MESSAGE_FIELDS: dict[str, dict[int, str]] = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {1: "bool live"},
    "ServerReadyRequest": {},
    "ServerReadyResponse": {1: "bool ready"},
    "ServerMetadataRequest": {},
    "ServerMetadataResponse": {**_MODEL_REFERENCE, 3: "repeated string extensions"},
    "ModelReadyRequest": _MODEL_REFERENCE,
    "ModelReadyResponse": {1: "bool ready"},
    "ModelMetadataRequest": _MODEL_REFERENCE,
    "ModelMetadataResponse": {
        1: "string name",
        2: "repeated string versions",
        3: "string platform",
        4: "repeated Tensor inputs",
        5: "repeated Tensor outputs",
    },
    "ModelConfigRequest": _MODEL_REFERENCE,
    "ModelConfigResponse": {1: "ModelConfig config"},
    "ModelConfig": {1: "string name", 4: "int32 max_batch_size", 5: "repeated ModelInput input"},
    "ModelInput": {1: "string name", 8: "bool optional"},
    "ModelInferRequest": {
        **_MODEL_INFER,
        5: "repeated Tensor inputs",
        6: "repeated RequestedOutput outputs",
        7: "repeated bytes raw_input_contents",
    },
    "ModelInferResponse": {
        **_MODEL_INFER,
        4: "repeated ParameterEntry parameters",  # The wire format of a map.
        5: "repeated Tensor outputs",
        6: "repeated bytes raw_output_contents",
    },
    "Tensor": {**_TENSOR, 5: "TensorContents contents"},
    "TensorContents": {8: "repeated bytes bytes_contents"},
    "RequestedOutput": {1: "string name"},
    "ParameterEntry": {1: "string key", 2: "Parameter value"},
    "Parameter": {3: "string string_param"},
}


def _build_message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="open_inference.proto", syntax="proto3")
    for message_name, fields in _MESSAGE_FIELDS.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            *repeated, type_name, name = declaration.split()
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if type_name in _MESSAGE_FIELDS:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    return dict(message_factory.GetMessages([file]))


MESSAGE_CLASSES = _build_message_classes()
