"""`stubd serve` with its s3 extra, against an S3 server on loopback."""

import json
import os
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import numpy as np
import pytest

from tests.support.embedded import Scratch
from tests.support.installs import Fence, install_stubd
from tests.support.models import model, signature, write_models
from tests.support.server import Server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(300)

POLL = ["--model-control-mode=poll", "--repository-poll-secs=0.1"]
EXPLICIT = "--model-control-mode=explicit"
DUMMIES = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def reader(code, weights):
    """A model that answers with a number from its code and one from a file."""
    text = f"""
        WEIGHTS = int(Path(__file__).with_name("weights").read_text())
        mark("loaded", f"{code} {{WEIGHTS}}")

        class TritonPythonModel:
            def execute(self, requests):
                return [answer(OUT=[{code}, WEIGHTS]) for _ in requests]
    """
    return model(text) | {"1/weights": str(weights)}


def ask(server, name="m"):
    return server.infer(name, IN=np.zeros(1, np.int64))["OUT"].tolist()


def load(server, name):
    return server.post(f"/v2/repository/models/{name}/load")


class Bucket:
    def __init__(self, port, switches):
        self.name, self._port, self._switches = uuid.uuid4().hex, port, switches
        self.url = f"s3://127.0.0.1:{port}/{self.name}/models"
        self._send("PUT", "")

    def put(self, name, files):
        for path, content in files.items():
            self.put_key(f"models/{name}/{path}", content)

    def put_key(self, key, content):
        self._send("PUT", f"/{key}", content.encode() if isinstance(content, str) else content)

    def begin_upload(self, name, path, content):
        """Uploads in parts, as tools do with a large file. Gives a function that completes it."""
        key = f"/models/{name}/{path}"
        upload = (
            "?uploadId="
            + re.search("<UploadId>(.*?)<", self._send("POST", key, query="?uploads")[1])[1]
        )
        tag = self._send("PUT", key, content.encode(), f"{upload}&partNumber=1")[0]["ETag"]
        part = f"<Part><PartNumber>1</PartNumber><ETag>{tag}</ETag></Part>"
        body = f"<CompleteMultipartUpload>{part}</CompleteMultipartUpload>"
        return lambda: self._send("POST", key, body.encode(), upload)

    def delete(self, name, paths):
        for path in paths:
            self._send("DELETE", f"/models/{name}/{path}")

    def publish(self):
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": "*"}
        self._send("PUT", "", json.dumps({"Statement": [rule]}).encode(), "?policy")

    def switch(self, kind):
        return self._switches / f"{kind}-{self.name}"

    def asked(self, ending):
        paths = Scratch(self._switches).marks(f"asked-{self.name}")
        return sum(path.endswith(ending) for path in paths)

    def wait_for_polls(self):
        before = self.asked(self.name)
        wait_until(lambda: self.asked(self.name) >= before + 3, "three more listings")

    def hold_listings(self, after):
        """Lets so many listings of the whole repository pass, and waits until the next is held."""
        scratch, name = Scratch(self._switches), f"listings-{self.name}"
        with self.switch("listings").open("a") as switch:
            switch.write("pass\n" * after)
        passes = scratch.marks(name).count("pass")
        wait_until(lambda: scratch.marks(name).count("came") > passes, "a listing to be held")

    def _send(self, method, path, body=b"", query=""):
        connection = HTTPConnection("127.0.0.1", self._port, timeout=60)  # it leaves `..` alone
        headers = {"Authorization": "AWS dummy:dummy", "Content-Type": "application/octet-stream"}
        connection.request(method, quote(f"/{self.name}{path}") + query, body, headers)
        with closing(connection), connection.getresponse() as response:
            assert response.status < 300
            return response.headers, response.read().decode()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return install_stubd(
        tmp_path_factory.mktemp("s3"), "moto[s3]", "flask", "flask-cors", extra="s3"
    )


@pytest.fixture(scope="module")
def s3(python, tmp_path_factory):
    switches = tmp_path_factory.mktemp("switches")
    fence, program = Fence(switches), Path(__file__).with_name("s3_server.py")
    with (
        (switches / "log").open("wb") as log,
        subprocess.Popen(
            [python, program, switches], env=fence.env | DUMMIES, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            port = process.stdout.readline()
            assert port, (switches / "log").read_text()
            yield int(port), switches
        finally:
            process.kill()
    fence.check()


@pytest.fixture
def bucket(s3):
    return Bucket(*s3)


@pytest.fixture
def temporary(tmp_path):
    (tmp_path / "tmp").mkdir()
    return tmp_path / "tmp"


@pytest.fixture
def fenced(tmp_path, temporary):
    fence = Fence(tmp_path)
    yield fence.env | DUMMIES | {"TMPDIR": str(temporary)}
    fence.check()


@pytest.fixture
def serve(python, tmp_path, temporary, fenced):
    def start(url, *flags, wait=True, python=python, env=fenced):
        with (
            mock.patch("tests.support.server.STUBD", [python, "-m", "stubd"]),
            mock.patch.dict(os.environ, env, clear=True),
        ):
            server = Server(url, tmp_path / uuid.uuid4().hex, *flags)
        stack.callback(server.stop)
        if wait:
            server.wait_until_started()
        return server

    with ExitStack() as stack:
        yield start
    assert not list(temporary.glob("stubd-mirror-*"))


def test_polling_follows_new_changed_and_deleted_models(serve, bucket):
    bucket.put("m", reader(1, 1))
    server = serve(bucket.url, *POLL)
    assert ask(server) == [1, 1]
    bucket.put("m", {"1/weights": "2"})
    wait_until(lambda: ask(server) == [1, 2], "the new weights")
    bucket.wait_for_polls()
    assert bucket.asked("m/1/model.py") == 1
    assert server.marks("loaded") == ["1 1", "1 2"]
    bucket.put("new", reader(3, 3))
    wait_until(lambda: server.is_ready("new"), "the new model")
    bucket.delete("m", reader(1, 1))
    wait_until(lambda: not server.is_ready("m"), "the deleted model to go")


def test_polling_waits_for_the_end_of_an_update(serve, bucket):
    bucket.put("m", reader(1, 1))
    server = serve(bucket.url, *POLL)
    complete = bucket.begin_upload("m", "1/weights", "2")
    bucket.put("m", {"1/model.py": reader(2, 2)["1/model.py"]})
    server.wait_for_log("waits for the upload of models/m/1/weights")
    bucket.wait_for_polls()
    complete()
    wait_until(lambda: ask(server) == [2, 2], "the whole update")
    assert server.marks("loaded") == ["1 1", "2 2"]


def test_polling_takes_no_change_that_only_one_listing_has_shown(serve, bucket):
    bucket.put("m", reader(1, 1))
    server = serve(bucket.url, *POLL)
    bucket.hold_listings(after=0)
    bucket.put("m", {"1/weights": "2"})
    bucket.hold_listings(after=1)
    bucket.put("m", reader(2, 2))
    bucket.switch("listings").unlink()
    wait_until(lambda: ask(server) == [2, 2], "the whole update")
    assert server.marks("loaded") == ["1 1", "2 2"]


def test_on_demand_mode_copies_a_model_for_its_first_request_and_finds_new_ones(serve, bucket):
    bucket.put("m", reader(1, 1))
    server = serve(bucket.url, "--model-control-mode=on-demand", "--repository-poll-secs=0.1")
    assert server.is_ready("m") and ask(server) == [1, 1]
    bucket.put("later", reader(2, 2))
    wait_until(lambda: server.post("/v2/models/later/generate", {"IN": 0}).ok, "the new model")
    assert ask(server, "later") == [2, 2]


def test_explicit_mode_copies_only_what_is_loaded_and_afresh_at_each_load(serve, bucket, tmp_path):
    ensemble = f"""platform: "ensemble" {signature("INT64")}
        ensemble_scheduling {{ step {{ model_name: "m" model_version: -1
            input_map {{ key: "IN" value: "IN" }} output_map {{ key: "OUT" value: "OUT" }} }} }}"""
    bucket.put("m", reader(1, 1) | {"config.pbtxt": signature("INT64")})
    bucket.put("whole", {"config.pbtxt": ensemble, "7/": ""})
    bucket.put("unwanted", reader(9, 9))
    write_models(tmp_path / "local", {"near": reader(5, 5)})
    server = serve(bucket.url, f"--model-repository={tmp_path / 'local'}", EXPLICIT)
    client = server.client("http")
    names = [each["name"] for each in client.get_model_repository_index()]
    assert names == ["m", "near", "unwanted", "whole"]
    client.load_model("whole")
    assert ask(server, "whole") == [1, 1]
    assert client.get_model_metadata("whole")["versions"] == ["7"]
    bucket.put("m", reader(2, 2))
    client.load_model("whole")
    assert ask(server, "whole") == [2, 2]
    assert bucket.asked("unwanted/1/weights") == 0


def test_a_model_that_cannot_be_copied_whole_is_not_loaded_and_the_old_one_serves(serve, bucket):
    bucket.put("m", reader(1, 1))
    server = serve(bucket.url, EXPLICIT, "--load-model=m")
    bucket.put("m", reader(2, 2))
    for ending, words in ("weights", "cannot copy"), (bucket.name, "cannot list"):
        bucket.switch("deny").write_text(ending)
        assert words in load(server, "m").json()["error"]
    # A stub that starts now reads the folder, which must still be the old model.
    server.stubs()[0].kill()
    wait_until(lambda: len(server.marks("loaded")) == 2 and server.is_ready("m"), "a new stub")
    assert server.marks("loaded") == ["1 1", "1 1"]
    bucket.switch("deny").unlink()
    assert load(server, "m").ok
    assert ask(server) == [2, 2]


def test_a_model_that_changes_while_it_is_copied_is_copied_again(serve, bucket):
    bucket.put("m", reader(1, 1))
    server = serve(bucket.url, EXPLICIT)
    bucket.switch("hold").write_text("weights")
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load, server, "m")
        wait_until(lambda: bucket.asked("weights") and bucket.asked("model.py"), "the copy")
        bucket.put("m", reader(2, 2))
        bucket.switch("hold").unlink()
        assert loading.result().ok, loading.result().text
    assert server.marks("loaded") == ["2 2"]


def test_a_bucket_that_cannot_be_listed_unloads_nothing(serve, bucket):
    bucket.put("m", reader(1, 1))
    server = serve(bucket.url, *POLL)
    bucket.switch("deny").write_text("")
    bucket.wait_for_polls()
    assert ask(server) == [1, 1]
    assert server.log.count("cannot list") == 1
    bucket.put("m", {"1/weights": "2"})
    bucket.switch("deny").unlink()
    wait_until(lambda: ask(server) == [1, 2], "the new weights")


def test_no_key_leads_out_of_the_private_folder(serve, bucket, tmp_path, temporary):
    large = np.random.default_rng(1).bytes(17 << 20)
    odd = {"a b*[c]é": b"odd", "empty": b"", "marker": b"", "marker/large": large}
    bucket.put("m", reader(1, 1) | odd)
    for key in "m/../../../escaped", "../escaped", f"m/{tmp_path}/escaped", "m/./escaped":
        bucket.put_key(f"models/{key}", "x")
    bucket.put_key("models-beside/escaped/model.py", "x")
    server = serve(bucket.url)
    assert ask(server) == [1, 1]
    assert not list(tmp_path.rglob("escaped"))
    assert server.log.count("skipping the object") == 4
    [root] = temporary.glob("stubd-mirror-*")
    assert root.stat().st_mode & 0o777 == 0o700
    for path in odd.keys() - {"marker"}:
        assert (root / "0" / "m" / path).read_bytes() == odd[path]


def test_files_that_leave_or_become_folders_do_so_in_the_copy(serve, bucket, temporary):
    before, after = {"a": "1", "b/c": "2", "gone/d": "3"}, {"a/c": "4", "b": "5"}
    bucket.put("m", reader(1, 1) | before)
    server = serve(bucket.url, EXPLICIT, "--load-model=m")
    bucket.delete("m", before)
    bucket.put("m", after)
    assert load(server, "m").ok
    [folder] = temporary.glob("stubd-mirror-*/0/m")
    assert sorted(each.name for each in folder.iterdir()) == ["1", "a", "b"]
    assert {path: (folder / path).read_text() for path in after} == after


def test_the_copy_of_a_killed_server_goes_when_the_next_starts(serve, bucket, temporary):
    bucket.put("m", reader(1, 1))
    killed = serve(bucket.url, EXPLICIT)
    [stale] = temporary.glob("stubd-mirror-*")
    serve(bucket.url, EXPLICIT)
    assert stale.exists()
    killed.process.kill()
    killed.process.wait()
    serve(bucket.url, EXPLICIT)
    assert not stale.exists() and len(list(temporary.glob("stubd-mirror-*"))) == 2


def test_a_mistyped_path_or_bucket_stops_the_start(serve, bucket):
    bucket.put("m", reader(1, 1))
    for url in f"{bucket.url}x", bucket.url.replace(bucket.name, "absent"):
        server = serve(url)
        assert server.process.wait(60) != 0
        assert url in server.log and "Traceback" not in server.log


def test_without_the_extra_the_error_names_it(serve, bucket):
    if subprocess.run([sys.executable, "-c", "import s3fs"], capture_output=True).returncode == 0:
        pytest.skip("s3fs is installed here")
    server = serve(bucket.url, python=sys.executable)
    assert "needs stubd's 's3' extra" in server.log


def test_the_python_api_takes_a_url(python, bucket, fenced, tmp_path):
    bucket.put("m", reader(1, 2))
    code = f"import stubd; print(stubd.Server({bucket.url!r}).infer('m', {{}})['OUT'])"
    done = subprocess.run([python, "-c", code], env=fenced, cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"[1 2]\n", b"")


def test_a_public_bucket_needs_no_credentials(serve, bucket, fenced):
    bucket.put("m", reader(1, 2))
    bucket.publish()
    env = {name: value for name, value in fenced.items() if "ACCESS_KEY" not in name}
    assert ask(serve(bucket.url, env=env)) == [1, 2]


def test_copies_go_to_the_mount_directory_and_are_removed_from_it(serve, bucket, fenced, tmp_path):
    bucket.put("m", reader(1, 2))
    (mount := tmp_path / "mount").mkdir()
    server = serve(bucket.url, env=fenced | {"TRITON_AWS_MOUNT_DIRECTORY": str(mount)})
    assert ask(server) == [1, 2] and list(mount.rglob("weights"))
    server.stop()
    assert not list(mount.iterdir())
