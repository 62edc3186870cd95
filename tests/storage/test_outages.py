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
from tokenloom.storage import files, retries, signed_reads
from tokenloom.storage.random_access import Access, StoredFile


@pytest.fixture(autouse=True)
def _new_connections():
    files._remote.cache_clear()
    yield
    files._remote.cache_clear()


@pytest.fixture
def file(bucket, proxy):
    return StoredFile.open(bucket.put("a", b"0123456789"), Access())


def failing(proxy, fault, times, when=""):
    faults = itertools.repeat(fault, times)
    proxy.fault = lambda request: next(faults, None) if when in request else None


def test_an_outage_is_ridden_out_with_one_warning(file, proxy, monkeypatch):
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 600)
    failing(proxy, "503", 20)
    with pytest.warns(tl.TokenloomWarning, match="s3: the server answered 503.*up to 600 seconds") as warnings:
        assert file.read(2, 3) == b"234"
    assert len(warnings) == 1


def test_a_store_that_never_answered_is_waited_for_only_on_request(bucket, proxy, monkeypatch):
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 600)
    url = bucket.put("a", b"text")
    failing(proxy, "503", 14)
    with pytest.raises(tl.TokenloomError, match=r"tried 6 times.*set TOKENLOOM_OUTAGE_SECONDS"):
        storage.read_bytes(url)
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "1800")
    with pytest.warns(tl.TokenloomWarning, match="up to 1,800 seconds"):
        assert storage.read_bytes(url) == b"text"


def test_the_setting_is_checked_before_it_is_needed(bucket, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "10m")
    with pytest.raises(tl.TokenloomError, match="must be a number of seconds"):
        storage.exists(bucket.url)


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize("fault", ["silent", "trickling"])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_a_stalled_request_is_given_up_and_sent_again(bucket, proxy, monkeypatch, fault, side_by_side):
    def read():
        return storage.overlapped(lambda at: file.read(at, 3), [2, 5], side_by_side)

    monkeypatch.setattr(retries, "TIMEOUT", 0.5)
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "60")  # a busy machine may miss so short a time
    file = StoredFile.open(bucket.put("a", b"0123456789"), Access())
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "0")
    failing(proxy, fault, 1000)
    started = time.monotonic()
    with pytest.raises(tl.TokenloomError, match=r"no whole answer within 0\.5 seconds|timed out|trickles"):
        read()
    assert time.monotonic() - started < 10
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "60")
    failing(proxy, fault, 1)
    assert read() == [b"234", b"567"]


WAITING = {
    "prepare": "tl.prepare(URL + '/a.txt', OUT, tokenizer='bytes')",
    "a loader": "next(iter(tl.Loader(tl.load(URL + '/a.npy', dtype='uint8').samples(8), 4)))",
}


@pytest.mark.parametrize("work", WAITING)
def test_ctrl_c_ends_a_process_that_waits_for_a_silent_server(bucket, proxy, tmp_path, work):
    bucket.put("a.txt", b"text " * 2000), bucket.put("a.npy", bytes(10_000))
    # The reads that are large, or of a row, are made off the main thread.
    script = f"""
import signal, threading, tokenloom as tl
from tokenloom.storage.s3 import S3Store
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
            assert process.communicate(timeout=15)[1].rstrip().endswith("KeyboardInterrupt")
        finally:
            process.kill()


def test_an_expired_token_is_replaced_from_the_credentials_file(bucket, proxy, tmp_path, monkeypatch):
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


def test_signed_reads_come_back_after_a_passing_refusal(file, proxy, monkeypatch):
    monkeypatch.setattr(signed_reads, "FIRST_REST_SECONDS", 0)
    proxy.requests.clear()
    failing(proxy, "400", 1)
    assert [file.read(at, 1) for at in range(3)] == [b"0", b"1", b"2"]
    assert ["X-Amz-Signature" in each for each in proxy.requests] == [True, False, True, True]


def test_a_public_bucket_is_read_as_the_error_advises(bucket, proxy, monkeypatch):
    bucket.client.put_object(Bucket=bucket.name, Key="in/a", Body=b"text", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(tl.TokenloomError, match="set FSSPEC_S3_ANON=true"):
        storage.read_bytes(f"{bucket.url}/in/a")
    settings = {}
    fsspec.config.set_conf_env(settings, {"FSSPEC_S3_ANON": "true"})  # as it does on import
    monkeypatch.setitem(fsspec.config.conf, "s3", settings["s3"])
    assert storage.read_bytes(f"{bucket.url}/in/a") == b"text" and storage.list_folder(f"{bucket.url}/in")
