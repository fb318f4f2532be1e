"""Cancelling one request of a sequence, while a decoupled model of Triton's has another open."""

import pytest
import requests

from tests.support import sidecar
from tests.support.models import model, signature
from tests.support.sidecar import CPU, DECOUPLED, SEQUENCES, open_stream
from tests.support.waiting import wait_until

# Answers each request when the gate named by its id opens. With IN=1 it also answers at once.
PATIENT = model(
    """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                threading.Thread(target=self.answer, args=[request]).start()

        def answer(self, request):
            sender, name = request.get_response_sender(), request.request_id()
            threading.Thread(target=self.watch, args=[sender, name], daemon=True).start()
            if given(request).item():
                sender.send(answer(OUT=np.int32([[1]])))
            hold(name)
            sender.send(answer(OUT=np.int32([[2]])))

        def watch(self, sender, name):
            while not sender.is_cancelled():
                time.sleep(0.01)
            mark("cancelled", name)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
    CPU + "max_batch_size: 4\n" + signature("INT32") + SEQUENCES + DECOUPLED,
)


@pytest.fixture(scope="module")
def triton(make_triton_for_module):
    return make_triton_for_module({"patient": PATIENT}).start()


@pytest.fixture(scope="module")
def stubd(serve_for_module, triton):
    return serve_for_module({}, sidecar.upstream(triton))


def failures(stubd):
    lines = requests.get(stubd.url("/metrics", "metrics"), timeout=60).text.splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("nv_inference_request_failure"))


def test_the_other_request_is_answered_and_then_triton_cancels_both(stubd, triton):
    before = failures(stubd)
    with open_stream(stubd) as kept:
        with open_stream(stubd) as cancelled:
            cancelled.send("patient", [[0]], request_id="a", sequence_id=1, sequence_start=True)
            triton.wait_at_gate("a")
            kept.send("patient", [[0]], request_id="b", sequence_id=1)
            triton.wait_at_gate("b")
        wait_until(lambda: failures(stubd) > before, "stubd to see the cancellation")
        triton.open_gate("b")
        assert kept.outputs(1) == [[2]]
    wait_until(lambda: {"a", "b"} <= set(triton.marks("cancelled")), "the model to see both")


def test_a_request_that_triton_has_begun_to_answer_is_cancelled_there_alone(stubd, triton):
    with open_stream(stubd) as kept:
        with open_stream(stubd) as cancelled:
            cancelled.send("patient", [[1]], request_id="c", sequence_id=2, sequence_start=True)
            assert cancelled.outputs(1) == [[1]]
            kept.send("patient", [[0]], request_id="d", sequence_id=2)
            triton.wait_at_gate("d")
        wait_until(lambda: "c" in triton.marks("cancelled"), "the model to see it")
        triton.open_gate("d")
        assert kept.outputs(1) == [[2]]
