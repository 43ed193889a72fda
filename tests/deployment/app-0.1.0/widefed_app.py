from pathlib import Path

from widefed.deployment.flower import client_app, server_app

server = server_app(Path(__file__).parent)
client = client_app(Path(__file__).parent)
