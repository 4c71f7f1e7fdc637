"""An OpenAI-compatible endpoint for the loopback interface."""

import json
import re
from http.server import BaseHTTPRequestHandler

KEY = "sk-secret-123"


class MockJudgeHandler(BaseHTTPRequestHandler):
    """Responds with ``server.make_reply(...)``: a completion's text, or (status, body, headers)."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received_requests.append(
            (self.path, self.headers["Authorization"], body["model"])
        )
        self.server.received_bodies.append(body)
        prompt = body["messages"][0]["content"]
        sections = re.findall(r"<(?:question|answer .)>\n(.*?)\n</(?:que|ans)", prompt, re.DOTALL)
        reply = self.server.make_reply(*sections)
        status, text, *headers = reply if isinstance(reply, tuple) else (200, None)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        completion = {"choices": [{"message": {"content": reply}}]}
        self.wfile.write((text or json.dumps(completion)).encode())

    def log_message(self, *_):
        pass
