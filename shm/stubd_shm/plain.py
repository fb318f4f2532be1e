"""What the proxy and a stub agree on about plain models, which are functions with type hints.

The stub describes such a model in a parameter of its config, as JSON:

    {"methods": {NAME: {"description", "arguments", "result", "streams", "files", "outputs"}},
     "loose_inputs": [...], "loose_outputs": [...]}

inference/interface.py in the proxy says what each member means.

Besides the tensors that its config declares, the model has hidden ones. With those, an HTTP body
reaches pydantic as it was sent, and the proxy neither parses a request nor writes an answer.

    input  .json            UINT8 [n]: a JSON object of arguments
    input  .form.I.NAME     UINT8 [n]: a form's I-th field or file, for the parameter NAME
    output .METHOD          UINT8 [n]: the result as JSON; asking for it chooses the method
"""

FUNCTIONS = ("predict_batch", "predict", "embed", "rerank", "chat", "complete")
INTERFACE_PARAMETER = "PLAIN_INTERFACE"
HIDDEN = "."  # no parameter's name starts so
JSON_INPUT = ".json"
FORM_INPUT = ".form."
TOKENS_PARAMETER = "prompt_tokens"  # of a response from `embed` or `rerank`
MOST_ROWS = 100_000  # in one request
