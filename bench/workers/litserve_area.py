"""bench/models/area for LitServe, with its defaults but no access log. It checks no types."""

import sys

import litserve


class Area(litserve.LitAPI):
    def predict(self, request):
        return request["width"] * request["height"]


if __name__ == "__main__":
    host, port = sys.argv[1:]
    server = litserve.LitServer(Area(), accelerator="cpu")
    server.run(host=host, port=int(port), log_level="warning", generate_client_file=False)
