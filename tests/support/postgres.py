"""A PostgreSQL server of the tests' own, which listens only on a socket in its own folder."""

import contextlib
import os
import pathlib
import shutil
import signal
import subprocess
import tempfile
import time

import sqlalchemy as sa


class Server:
    def __init__(self, programs):
        self._programs, self._databases = pathlib.Path(programs), 0
        self._folder = pathlib.Path(tempfile.mkdtemp(prefix="pg"))
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--no-sync", "--auth=trust", "--username=tests", "--locale=C", "-EUTF8")
        self.start()

    def _run(self, program, *arguments):
        subprocess.run(
            [self._programs / program, "-D", self._folder / "data", *arguments],
            check=True,
            capture_output=True,
            cwd=self._folder,
            user=self._user,
            timeout=120,
        )

    def start(self):
        # Only the server ever crashes, and not the machine, so no write needs to reach the disk.
        options = f"-c listen_addresses='' -c fsync=off -k {self._folder}"
        self._run("pg_ctl", "start", "--wait", "-l", self._folder / "log", "-o", options)

    def crash(self):
        """Stop without a checkpoint, so that the next start has to recover."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _url(self, database):
        return f"postgresql+psycopg://tests@/{database}?host={self._folder}"

    def new_database(self, options=""):
        self._databases += 1
        engine = sa.create_engine(self._url("postgres"), isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE test{self._databases} {options}")
        engine.dispose()
        return self._url(f"test{self._databases}")

    def _client(self, program, url, *arguments, given=None):
        address = "-h", self._folder, "-U", "tests", "-d", sa.make_url(url).database
        command = [self._programs / program, *address, *arguments]
        return subprocess.run(command, check=True, capture_output=True, input=given).stdout

    def dump(self, url):
        return self._client("pg_dump", url, "--clean")

    def restore(self, url, dump):
        self._client("psql", url, "--single-transaction", "-v", "ON_ERROR_STOP=1", given=dump)

    def backends(self, url):
        """Return the process of each connection to a database."""
        name = sa.make_url(url).database
        query = f"SELECT pid FROM pg_stat_activity WHERE datname = '{name}' AND usename = 'tests'"
        return list(map(int, self._client("psql", self._url("postgres"), "-Atc", query).split()))

    @contextlib.contextmanager
    def paused(self, url):
        """Stop those processes, whose sockets stay open."""
        backends = self.backends(url)
        for pid in backends:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in backends:
                os.kill(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def pooler(self, program, url):
        """Yield the URL of a PgBouncer, which lends its connections in turn for a transaction."""
        name = sa.make_url(url).database
        settings = self._folder / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\n{name} = host={self._folder} user=tests\n[pgbouncer]\n"
            f"listen_addr =\nlisten_port = 6543\nunix_socket_dir = {self._folder}\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
            "server_reset_query_always = 1\n"  # so that nothing of a session outlives a transaction
        )
        with subprocess.Popen([program, "-q", settings], user=self._user) as process:
            try:
                while not (self._folder / ".s.PGSQL.6543").exists():
                    assert process.poll() is None
                    time.sleep(0.01)
                yield f"{url}&port=6543"
            finally:
                process.terminate()

    def remove(self):
        self.crash()
        shutil.rmtree(self._folder)
