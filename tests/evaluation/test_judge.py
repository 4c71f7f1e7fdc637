import time
from email.utils import formatdate

import pytest
import requests

from omniquant.errors import OmniQuantError
from omniquant.evaluation.judge import Judge
from tests.evaluation.mock_judge import KEY


@pytest.fixture
def forbid_requests(monkeypatch):
    monkeypatch.setattr(
        requests.Session, "send", lambda *_, **__: pytest.fail("a request was sent")
    )


def request_choice(client):
    return client.choose_answer("question", "a", "b")[0]


@pytest.mark.usefixtures("forbid_requests")
@pytest.mark.parametrize(
    "url", ["http://judge.invalid/v1", "HTTP://localhost.invalid:80/v1", "http://192.0.2.1/v1"]
)
def test_judge_rejects_key_over_plain_http(monkeypatch, url):
    monkeypatch.setenv("OMNIQUANT_JUDGE_KEY", KEY)
    with pytest.raises(OmniQuantError, match="unencrypted"):
        Judge(url, "j")
    monkeypatch.delenv("OMNIQUANT_JUDGE_KEY")
    assert Judge(url, "j").model == "j"


@pytest.mark.usefixtures("forbid_requests")
@pytest.mark.parametrize(
    "url", ["https://judge.invalid/v1", "http://localhost:8000/v1", "http://[::1]:8000/v1"]
)
def test_judge_accepts_key_over_https_or_loopback(monkeypatch, url):
    monkeypatch.setenv("OMNIQUANT_JUDGE_KEY", KEY)
    assert Judge(url, "j").model == "j"


@pytest.mark.usefixtures("forbid_requests")
@pytest.mark.parametrize("url", ["https://:pw@judge.invalid", "http://judge.invalid\\@localhost/"])
def test_judge_rejects_credentials_in_url(url):
    with pytest.raises(OmniQuantError, match="without credentials"):
        Judge(url, "j")


def test_judge_bypasses_proxy_for_loopback(judge, monkeypatch):
    # The mock is its own proxy: a proxied request would have an absolute URL as its path.
    monkeypatch.setenv("http_proxy", judge.url.removesuffix("/v1/"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    judge.make_reply = lambda *_: "[[A]]"
    request_choice(Judge(judge.url, "j"))
    assert judge.received_requests == [("/v1/chat/completions", f"Bearer {KEY}", "j")]


def test_judge_omits_temperature_after_rejection(judge):
    rejection = (400, '{"error": {"param": "temperature", "code": "unsupported_value"}}')
    judge.make_reply = lambda *_: (
        rejection if "temperature" in judge.received_bodies[-1] else "[[B]]"
    )
    client = Judge(judge.url, "j")
    assert [request_choice(client), request_choice(client), client.temperature] == ["B", "B", None]
    assert [body.get("temperature") for body in judge.received_bodies] == [0, None, None]


@pytest.mark.parametrize(
    ("header", "expected_seconds"), [("45", 45), ("2.5", 2.5), ("soon", 1), (None, 120)]
)
def test_judge_waits_for_retry_after(judge, header, expected_seconds):
    tolerance = 0 if header else 10
    header = header or formatdate(time.time() + expected_seconds, usegmt=True)
    replies = iter([(429, "busy", ("Retry-After", header)), "[[A]]"])
    judge.make_reply = lambda *_: next(replies)
    assert request_choice(Judge(judge.url, "j")) == "A"
    assert judge.delays == [pytest.approx(expected_seconds, abs=tolerance)]


def test_judge_backs_off_until_timeout_and_recovers(judge):
    judge.make_reply = lambda *_: (429, "busy")
    client = Judge(judge.url, "j")
    for _ in range(3):
        with pytest.raises(OmniQuantError, match=r"status 429.*rate limit"):
            request_choice(client)
    assert judge.delays[:8] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert 840 < sum(judge.delays) <= 900

    replies = iter(["[[A]]", (429, "busy", ("Retry-After", "100")), "[[B]]"])
    judge.make_reply = lambda *_: next(replies)
    assert [request_choice(client), request_choice(client)] == ["A", "B"]


@pytest.mark.parametrize(
    "reply", [(429, "insufficient_quota"), (429, "tomorrow", ("Retry-After", "86400"))]
)
def test_judge_does_not_wait_for_exhausted_quota(judge, reply):
    judge.make_reply = lambda *_: reply
    with pytest.raises(OmniQuantError, match="status 429"):
        request_choice(Judge(judge.url, "j"))
    assert (len(judge.received_requests), judge.delays) == (1, [])
