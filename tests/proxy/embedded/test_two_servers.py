import sys

from tests.support.faults import in_background
from tests.support.models import model

GATHERS = """
import asyncio

class TritonPythonModel:
    async def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="slow", inputs=requests[0].inputs(), requested_output_names=[]
        )
        responses = await asyncio.gather(*(call.async_exec() for _ in range(150)))
        return [answer(OUT=[sum(not each.has_error() for each in responses)])]
"""
SLOW = """
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.012)
        return [answer(OUT=[1])]
"""


def test_two_servers_with_many_slow_calls_leave_each_others_stubs_alone(embed):
    servers = [embed({"gathers": model(GATHERS), "slow": model(SLOW)}) for _ in range(2)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that the servers' threads interleave finely
    try:
        results = [in_background(server.infer, "gathers", {"IN": [1]}) for server in servers]
        assert [each.result(60)["OUT"] for each in results] == [150, 150]
    finally:
        sys.setswitchinterval(interval)
