"""A PostgreSQL server of the tests' own, which listens only on a socket in its own folder."""

import os
import pathlib
import shutil
import subprocess
import tempfile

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

    def new_database(self):
        self._databases += 1
        engine = sa.create_engine(self._url("postgres"), isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE test{self._databases}")
        engine.dispose()
        return self._url(f"test{self._databases}")

    def remove(self):
        self.crash()
        shutil.rmtree(self._folder)
