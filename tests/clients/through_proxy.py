"""Starts nginx or HAProxy in front of a server, and makes one call through it with no retry.

usage: through_proxy.py nginx|haproxy PROGRAM URL SETTINGS
SETTINGS go into nginx's location block, which has two servers, or into HAProxy's backend.
"""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

kind, program, url, settings = sys.argv[1:]
upstream = urlsplit(url).netloc

with tempfile.TemporaryDirectory() as folder:
    # A socket in a folder of its own cannot be taken by another run, as a port can.
    file, address = Path(folder, "proxy.conf"), f"{folder}/socket"
    if kind == "nginx":
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        temporary = "".join(f"{name}_temp_path {folder};" for name in kinds)
        file.write_text(f"""
            daemon off; master_process off; pid {folder}/pid; events {{}}
            http {{
              access_log off; {temporary}
              upstream model {{ server {upstream} max_fails=0; server {upstream} max_fails=0; }}
              server {{
                listen unix:{address};
                location / {{ proxy_pass http://model; {settings} }}
              }}
            }}""")
        command = [program, "-e", "stderr", "-c", file]
    else:
        lines = ["defaults", "mode http", "listen model", f"bind unix@{address}"]
        file.write_text("\n".join([*lines, f"server one {upstream}", *settings.split(";"), ""]))
        command = [program, "-q", "-f", file]
    with subprocess.Popen(command) as proxy:
        try:
            body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
            connection = http.client.HTTPConnection("proxy")
            connection.sock, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + 30
            while connection.sock.connect_ex(address):
                assert proxy.poll() is None and time.monotonic() < deadline, "no proxy listens"
                time.sleep(0.01)
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            print(connection.getresponse().read().decode())
        finally:
            proxy.kill()
