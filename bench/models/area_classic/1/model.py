import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            width = pb_utils.get_input_tensor_by_name(request, "width").as_numpy()
            height = pb_utils.get_input_tensor_by_name(request, "height").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("area", width * height)]))
        return responses
