import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from stubd_stub.tracebacks import headline, model_traceback
from tests.support.models import model

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="older NumPy allows some of these"
)
ADVICE = "numpy<2 in a requirements.txt"
TAKES_A_ROW = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer(OUT=[int(given(request))]) for request in requests]
"""


def raised_by(code):
    with pytest.raises(Exception) as caught:
        exec(code, {"np": np})
    return caught.value


@pytest.mark.parametrize(
    "code",
    [
        "int(np.ones(1))",
        "'%d' % np.ones(1)",
        "np.zeros(3)[0] = np.ones(1)",
        "np.float_",
        "np.product",
        "from numpy import NaN",
        "import numpy.lib.function_base",
        "np.ones(1).tostring()",
        "np.array([1], copy=False)",
        "np.fromstring(b'ab', np.uint8)",
        "np.ones(1, np.uint8) + 300",
        "np.dtype('string_')",
        "np.reshape(np.ones(1), newshape=1)",
        "try: np.Inf\nexcept Exception as error: raise RuntimeError('failed') from error",
    ],
)
def test_an_error_that_numpy_1_would_not_raise_says_how_to_pin_it(code):
    error = raised_by(code)
    assert headline(error).count(ADVICE) == model_traceback(error).count(ADVICE) == 1


@pytest.mark.parametrize("code", ["np.arrray", "np.float", "int([1])", "np.ones(2) + np.ones(3)"])
def test_an_error_that_numpy_1_raises_too_has_no_advice(code):
    assert ADVICE not in headline(raised_by(code))


def test_the_advice_reaches_a_client_and_a_failed_load(serve):
    models = {"row": model(TAKES_A_ROW), "old": model("np.string_")}
    server = serve(models, "--exit-on-error=false")
    with pytest.raises(InferenceServerException, match=f"TypeError: .*{ADVICE}"):
        server.infer("row", IN=[1])
    assert ADVICE in server.post("/v2/repository/index").text
