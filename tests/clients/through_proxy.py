"""Starts nginx or HAProxy in front of a server, and makes one call through it with no retry.

usage: through_proxy.py nginx|haproxy PROGRAM URL SETTINGS
SETTINGS go into nginx's location block, which has two servers, or into HAProxy's backend.
"""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

kind, program, url, settings = sys.argv[1:]
upstream = urlsplit(url).netloc
# The proxy inherits this socket, so it listens at once and no other run can take its port.
listener = socket.create_server(("127.0.0.1", 0))
descriptor, port = listener.fileno(), listener.getsockname()[1]

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "proxy.conf")
    if kind == "nginx":
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        temporary = "".join(f"{name}_temp_path {folder};" for name in kinds)
        file.write_text(f"""
            daemon off; master_process off; pid {folder}/pid; events {{}}
            http {{
              access_log off; {temporary}
              upstream model {{ server {upstream} max_fails=0; server {upstream} max_fails=0; }}
              server {{
                listen 127.0.0.1:{port};
                location / {{ proxy_pass http://model; {settings} }}
              }}
            }}""")
        command = [program, "-e", "stderr", "-c", file]
    else:
        lines = ["defaults", "mode http", "listen model", f"bind fd@{descriptor}"]
        file.write_text("\n".join([*lines, f"server one {upstream}", *settings.split(";"), ""]))
        command = [program, "-q", "-f", file]
    environment = {**os.environ, "NGINX": f"{descriptor};"}
    with subprocess.Popen(command, pass_fds=[descriptor], env=environment) as proxy:
        try:
            body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            print(connection.getresponse().read().decode())
        finally:
            proxy.kill()
