import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import ECHO, model, write_models

PRINTS = """
class TritonPythonModel:
    def execute(self, requests):
        print("said", given(requests[0])[0])
        return [answer(OUT=[0])]
"""


class Blocks(logging.Handler):
    def __init__(self):
        super().__init__()
        self.entered, self.released, self.messages = threading.Event(), threading.Event(), []

    def emit(self, record):
        if record.getMessage().startswith("said"):
            self.entered.set()
            self.released.wait()
            self.messages.append(record.getMessage())


def test_a_handler_that_blocks_holds_up_no_call_and_has_every_line_after_close(embed, caplog):
    server, handler = embed({"m": model(PRINTS)}), Blocks()
    logging.getLogger("stubd").addHandler(handler)
    with caplog.at_level("INFO", "stubd"), ThreadPoolExecutor(1) as pool:
        try:
            for number in range(20):
                pool.submit(server.infer, "m", {"IN": [number]}).result(10)
                assert handler.entered.wait(10)
        finally:
            handler.released.set()
            server.close()
            logging.getLogger("stubd").removeHandler(handler)
    assert handler.messages == [f"said {number}" for number in range(20)]


def test_a_program_exits_though_nobody_reads_the_stream_of_its_handler(tmp_path):
    write_models(tmp_path / "models", {"m": model("print(('x' * 200 + '\\n') * 500)" + ECHO)})
    program = "import logging, stubd; logging.basicConfig(level='INFO'); stubd.Server('models')"
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=tmp_path, stderr=subprocess.PIPE
    ) as process:
        try:
            assert process.wait(30) == 0
        finally:
            process.kill()
