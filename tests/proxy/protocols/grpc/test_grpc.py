"""gRPC itself: through grpcio, and frame by frame."""

import gzip
import random

import grpc
import pytest
from tritonclient.grpc import service_pb2

from tests.support.models import model
from tests.support.waiting import wait_until
from tests.support.wire import GATED, MIRROR, RawGrpc, call, framed, infer_message, stream

INVALID_ARGUMENT, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, UNIMPLEMENTED = 3, 4, 8, 12

COUNTER = model(
    """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                sender = request.get_response_sender()
                for number in range(given(request)[0]):
                    sender.send(answer(OUT=np.uint8([number])))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
    "model_transaction_policy { decoupled: true }",
)


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module({"mirror": MIRROR, "gated": GATED, "counter": COUNTER})


@pytest.fixture
def client(server):
    with RawGrpc(server) as client:
        yield client


def refusal(function, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **keywords)
    return caught.value.code().name, caught.value.details()


def streamed_data(outcome):
    responses = map(service_pb2.ModelStreamInferResponse.FromString, outcome.replies)
    return [each.infer_response.raw_output_contents[0] for each in responses]


def test_a_response_names_its_model_and_request(server):
    response = call(server, infer_message(id="é" * 200))
    assert (response.model_name, response.model_version, response.id) == ("mirror", "1", "é" * 200)


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_a_stream_answers_everything_that_came_before_its_half_close(server, compression):
    rng = random.Random(4)
    payloads = [bytes([number]) * rng.choice([0, 1, 20_000, 400_000]) for number in range(40)]
    responses = stream(server, map(infer_message, payloads), compression=compression)
    assert [each.infer_response.raw_output_contents[0] for each in responses] == payloads


def test_an_error_names_its_request_and_leaves_the_stream_open(server):
    bad, good = stream(server, [infer_message(model="absent", id="a"), infer_message(id="b")])
    assert "'absent'" in bad.error_message
    assert (bad.infer_response.id, good.infer_response.id, good.error_message) == ("a", "b", "")
    for each in bad, good:
        assert each.infer_response.parameters["triton_final_response"].bool_param


def test_a_stream_can_ask_to_be_ended_by_an_error(server):
    metadata = [("triton_grpc_error", "true")]
    code, _ = refusal(stream, server, [infer_message(model="absent")], metadata=metadata)
    assert code == "NOT_FOUND"


@pytest.mark.parametrize("wanted", [False, True])
def test_a_final_flag_by_itself_is_sent_only_on_request(server, wanted):
    parameters = {"triton_enable_empty_final_response": {"bool_param": wanted}}
    responses = stream(server, [infer_message(b"\2", model="counter", parameters=parameters)])
    assert [
        (list(each.raw_output_contents), each.parameters["triton_final_response"].bool_param)
        for each in (each.infer_response for each in responses)
    ] == [([b"\0"], False), ([b"\1"], False)] + [([], True)] * wanted


def test_a_decoupled_model_needs_a_stream(server):
    assert refusal(call, server, infer_message(model="counter"))[0] == "UNIMPLEMENTED"
    assert server.post("/v2/models/counter/infer", {"inputs": []}).status_code == 501


def test_an_unknown_method_is_unimplemented(server):
    assert refusal(call, server, b"", "Divine")[0] == "UNIMPLEMENTED"


def test_each_call_of_a_connection_has_its_own_deadline(server, client):
    timeouts = "99999999H", "300m", "100m", "1H", "200m"
    numbers = [client.open("ModelInfer", ("grpc-timeout", each)) for each in timeouts]
    for _ in range(200):  # their deadlines are dropped again, and the others are kept
        client.send(
            quick := client.open("ModelInfer", ("grpc-timeout", "1M")),
            framed(infer_message()),
            end=True,
        )
        assert client.outcome(quick).status == 0
    for index in 1, 2, 4:
        assert client.outcome(numbers[index]).status == DEADLINE_EXCEEDED
    for index in 0, 3:
        client.send(numbers[index], framed(infer_message()), end=True)
        assert client.outcome(numbers[index]).status == 0


def test_the_server_itself_enforces_a_deadline(server, client):
    number = client.open("ModelInfer", ("grpc-timeout", "50m"))
    client.send(number, framed(infer_message(model="gated", id="never")), end=True)
    assert client.outcome(number).status == DEADLINE_EXCEEDED


def test_a_reset_cancels_the_request_and_keeps_the_connection(server, client):
    number = client.open()
    client.send(number, framed(infer_message(model="gated", id="reset")), end=True)
    server.wait_at_gate("reset")
    client.reset(number)
    wait_until(lambda: "reset" in server.marks("cancelled"), "the model to see it cancelled")
    client.send(number := client.open(), framed(infer_message()), end=True)
    assert client.outcome(number).status == 0


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_tensor_may_expand_as_far_as_it_declares(server, compression):
    data = bytes(20 << 20)
    assert call(server, infer_message(data), compression=compression).raw_output_contents == [data]


def test_a_string_may_expand_as_far_as_its_field_declares(server):
    data = (20 << 20).to_bytes(4, "little") + bytes(20 << 20)
    response = call(server, infer_message(data, "BYTES", [1]), compression=grpc.Compression.Gzip)
    assert response.raw_output_contents == [data]


def test_responses_are_compressed_only_for_clients_that_accept_it(serve):
    server = serve({"mirror": MIRROR}, "--grpc-infer-response-compression-level=high")
    message = infer_message(bytes(5000))
    assert call(server, message).raw_output_contents == [bytes(5000)]
    with RawGrpc(server) as client:
        replies = []
        for accepted in "identity", "gzip":
            number = client.open("ModelInfer", ("grpc-accept-encoding", accepted))
            client.send(number, framed(message), end=True)
            replies += client.outcome(number).replies
    assert gzip.decompress(replies[1]) == replies[0]


def test_messages_may_be_cut_into_frames_at_any_byte(client):
    wire = framed(infer_message(b"ab")) + framed(infer_message(b"cd"))
    for cut in range(1, len(wire)):
        number = client.open("ModelStreamInfer")
        client.send(number, wire[:cut])
        client.send(number, wire[cut:], end=True)
        assert streamed_data(client.outcome(number)) == [b"ab", b"cd"], cut


@pytest.mark.parametrize("seed", range(10))
def test_any_framing_of_any_messages_gives_the_same_answers(client, seed):
    rng = random.Random(seed)
    payloads = [rng.randbytes(rng.choice([0, 3, 900, 17_000])) for _ in range(3)]
    wire = b""
    for payload in payloads:
        data, compressed = infer_message(payload).SerializeToString(), rng.random() < 0.3
        wire += framed(gzip.compress(data) if compressed else data, compressed=compressed)
    number = client.open("ModelStreamInfer", ("grpc-encoding", "gzip"))
    while wire:
        size = rng.choice([1, 2, 4, 7, 100, 5000])
        client.send(number, wire[:size], end=size >= len(wire))
        wire = wire[size:]
    assert streamed_data(client.outcome(number)) == payloads


def test_damaged_frames_are_never_an_internal_error(client):
    rng, statuses = random.Random(5), set()
    for _ in range(400):
        wire = bytearray(framed(infer_message(b"abcd", id="x")))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(wire))
            wire[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        number = client.open("ModelInfer", ("grpc-encoding", "gzip"))
        client.send(number, bytes(wire), end=True)
        statuses.add(client.outcome(number).status)
    not_found = 5
    assert {0, INVALID_ARGUMENT} <= statuses <= {0, INVALID_ARGUMENT, not_found, RESOURCE_EXHAUSTED}


@pytest.mark.parametrize(
    ("wire", "status", "words"),
    [
        (b"", INVALID_ARGUMENT, "needs a message"),
        (b"\0\0", INVALID_ARGUMENT, "in the middle of a message"),
        (framed(infer_message())[:-1], INVALID_ARGUMENT, "in the middle of a message"),
        (framed(infer_message()) * 2, INVALID_ARGUMENT, "takes one message"),
        (framed(b"\xff"), INVALID_ARGUMENT, "malformed ModelInferRequest"),
        (b"\0\xff\xff\xff\xff", RESOURCE_EXHAUSTED, "over the limit of 2 GiB"),
        (framed(b"x", compressed=True), UNIMPLEMENTED, "use gzip or deflate"),
    ],
)
def test_a_badly_framed_call_is_refused_with_the_cause(client, wire, status, words):
    client.send(number := client.open(), wire, end=True)
    outcome = client.outcome(number)
    assert outcome.status == status
    assert words in outcome.message


def test_a_clients_long_text_fits_in_the_status(server):
    code, details = refusal(call, server, infer_message(model="日本%\n" * 20_000))
    assert code == "NOT_FOUND"
    assert "日本%" in details
