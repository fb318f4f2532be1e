import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.05)  # as if it waited for a device, so that the client has a core to itself
        values = pb_utils.get_input_tensor_by_name(requests[0], "INPUT").as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", values)])]
