"""A bucket that fails for a while, stalls, or wants other credentials."""

import itertools
import signal
import subprocess
import sys
import time

import fsspec
import pytest

import tokenloom as tl
from tokenloom import storage
from tokenloom.storage import files, retries
from tokenloom.storage.random_access import Access, StoredFile


@pytest.fixture
def new_connections():
    files._remote.cache_clear()
    yield
    files._remote.cache_clear()


@pytest.fixture
def file(bucket, proxy):
    return StoredFile.open(bucket.put("a", b"0123456789"), Access())


def failing(proxy, fault, times, when=""):
    faults = itertools.repeat(fault, times)
    proxy.fault = lambda request: next(faults, None) if when in request else None


def test_an_outage_is_ridden_out_with_one_warning_for_ten_minutes(file, proxy, clock, monkeypatch):
    monkeypatch.delenv("TOKENLOOM_OUTAGE_SECONDS")
    failing(proxy, "503", 20)
    with pytest.warns(tl.TokenloomWarning, match="s3: the server answered 503.*up to 600 seconds") as warnings:
        assert file.read(2, 3) == b"234"
    assert len(warnings) == 1 and clock.slept == pytest.approx(0.1 + 0.3 + 1 + 3 + 16 * 8, abs=0.01)
    failing(proxy, "503", 1000)
    with pytest.warns(tl.TokenloomWarning), pytest.raises(tl.TokenloomError, match="tried 80 times in 604 seconds"):
        file.read(2, 3)


def test_a_store_that_never_answered_is_waited_for_only_on_request(bucket, proxy, new_connections, monkeypatch):
    monkeypatch.delenv("TOKENLOOM_OUTAGE_SECONDS")
    url = bucket.put("a", b"text")
    failing(proxy, "503", 14)
    with pytest.raises(tl.TokenloomError, match=r"tried 6 times.*set TOKENLOOM_OUTAGE_SECONDS"):
        storage.read_bytes(url)
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "1800")
    with pytest.warns(tl.TokenloomWarning, match="up to 1,800 seconds"):
        assert storage.read_bytes(url) == b"text"


def test_the_setting_is_checked_before_it_is_needed(bucket, new_connections, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "10m")
    with pytest.raises(tl.TokenloomError, match="must be a number of seconds"):
        storage.exists(bucket.url)


@pytest.mark.parametrize("fault", ["silent", "trickling"])
def test_a_stalled_request_is_sent_again(file, proxy, clock, monkeypatch, fault):
    def stall_once(request):
        if len(proxy.requests) == 1:
            clock.seconds += 31
            return fault

    monkeypatch.delenv("TOKENLOOM_OUTAGE_SECONDS")
    proxy.requests.clear()
    proxy.fault = stall_once
    with pytest.warns(tl.TokenloomWarning, match="no whole answer within 30 seconds|timed out"):
        assert file.read(2, 3) == b"234"
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("fault", ["silent", "trickling"])
def test_rows_that_are_read_side_by_side_give_up_on_a_stalled_server(
    file, proxy, clock, new_connections, monkeypatch, fault
):
    if fault == "silent":  # only the socket's own time-out ends that wait. No answer ever comes, so any will do
        monkeypatch.setattr(retries, "TIMEOUT", 0.01)
    failing(proxy, fault, 1000)
    clock.step = 31
    with pytest.raises(tl.TokenloomError, match=r"no whole answer within|timed out|trickles in"):
        storage.overlapped(lambda at: file.read(at, 3), [2, 5], True)


WAITING = {
    "prepare": "tl.prepare(URL + '/a.txt', OUT, tokenizer='bytes')",
    "a loader": "next(iter(tl.Loader(tl.load(URL + '/a.npy', dtype='uint8').samples(8), 4)))",
}


@pytest.mark.parametrize("work", WAITING)
def test_ctrl_c_ends_a_process_that_waits_for_a_silent_server(bucket, proxy, tmp_path, work):
    bucket.put("a.txt", b"text " * 2000), bucket.put("a.npy", bytes(10_000))
    # The reads that are large, or of a row, are made off the main thread. With the clock stopped, none is ever late.
    script = f"""
import signal, threading, tokenloom as tl
from tokenloom.storage import waiting
from tokenloom.storage.s3 import S3Store
waiting.clock.now = lambda: 0
URL, OUT, read = {bucket.url!r}, {str(tmp_path / "out")!r}, S3Store.read
def read_elsewhere(store, path, *place):
    on_main = threading.current_thread() is threading.main_thread()
    return read(store, path if on_main or place[1] == 1024 else path + ".silent", *place)
S3Store.read = read_elsewhere
signal.signal(signal.SIGINT, signal.default_int_handler)
{WAITING[work]}
"""
    failing(proxy, "silent", 1000, when=".silent")
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not any(".silent" in each for each in proxy.requests):
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=120)[1].rstrip().endswith("KeyboardInterrupt")
        finally:
            process.kill()


def test_an_expired_token_is_replaced_from_the_credentials_file(bucket, proxy, new_connections, tmp_path, monkeypatch):
    def renew(token):
        keys = f"aws_access_key_id=dummy\naws_secret_access_key=dummy\naws_session_token={token}"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    renew("token0")
    file = StoredFile.open(bucket.put("a", b"0123"), Access())
    requests = [
        lambda: file.read(1, 2) == b"12",
        lambda: storage.size_of(file.path) == 4,
        lambda: storage.list_folder(bucket.url) == {"a": False},
        lambda: storage.write_bytes(f"{bucket.url}/b", b"b") is None,
    ]
    for number, succeeds in enumerate(requests):
        proxy.expired_token = f"token{number}"
        renew(f"token{number + 1}")
        assert succeeds()
    proxy.expired_token = "token4"
    with pytest.raises(tl.TokenloomError, match=r"token has expired.*credentials"):
        file.read(1, 2)


def test_a_failed_page_of_a_listing_is_the_only_one_asked_for_again(bucket, proxy):
    names = [f"{number:03}" for number in range(bucket.page_size + 1)]
    for name in names:
        bucket.put(f"in/{name}", b"")
    failing(proxy, "503", 2, when="continuation-token")
    assert list(storage.list_folder(f"{bucket.url}/in")) == names
    assert ["continuation-token" in each for each in proxy.requests] == [False, True, True, True]


def test_signed_reads_come_back_after_a_passing_refusal(new_connections, file, proxy, clock):
    proxy.requests.clear()
    failing(proxy, "400", 1)
    assert [file.read(at, 1) for at in range(2)] == [b"0", b"1"]
    clock.seconds += 1
    assert file.read(2, 1) == b"2"
    assert ["X-Amz-Signature" in each for each in proxy.requests] == [True, False, False, True]


def test_a_public_bucket_is_read_as_the_error_advises(bucket, proxy, new_connections, monkeypatch):
    bucket.client.put_object(Bucket=bucket.name, Key="in/a", Body=b"text", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(tl.TokenloomError, match="set FSSPEC_S3_ANON=true"):
        storage.read_bytes(f"{bucket.url}/in/a")
    settings = {}
    fsspec.config.set_conf_env(settings, {"FSSPEC_S3_ANON": "true"})  # as it does on import
    monkeypatch.setitem(fsspec.config.conf, "s3", settings["s3"])
    assert storage.read_bytes(f"{bucket.url}/in/a") == b"text" and storage.list_folder(f"{bucket.url}/in")
