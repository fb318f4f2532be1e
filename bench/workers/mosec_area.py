"""bench/models/area for mosec, with its defaults. It checks no types."""

import mosec


class Area(mosec.Worker):
    def forward(self, data):
        return data["width"] * data["height"]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Area, route="/predict")
    server.run()
