"""A standalone Spark cluster on loopback, and machines that share no folder."""

import itertools
import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from redis_servers import free_port
from serving import eventually

from freshfeed.services.jars import spark_home

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
SMALL = {
    "spark.sql.shuffle.partitions": 2,
    "spark.databricks.delta.snapshotPartitions": 1,
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
}


def end(process):
    """With all that it has started."""
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Machine:
    """A working folder, a home and a temporary folder of its own. With settings, it also has the certificates."""

    def __init__(self, site, name, values=None):
        self.folder = site.folder / "machines" / f"{name}-{next(site.numbers)}"
        self.log = site.logs / f"{self.folder.name}.log"
        self.path, self.config = self.folder / "home", self.folder / "config.yaml"
        (self.folder / "tmp").mkdir(parents=True)
        java = f"{site.outside.java_trust} -Djava.io.tmpdir={self.folder / 'tmp'} -XX:TieredStopAtLevel=1"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("SPARK", "PYSPARK"))}
        self.env |= {"HOME": str(self.folder), "TMPDIR": str(self.folder / "tmp"), "JAVA_TOOL_OPTIONS": java}
        self.env |= {"SPARK_HOME": str(spark_home()), "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true", "FRESHFEED_JARS__FOLDER": str(site.jars[0].parent)}
        if values:
            site.outside.equip(self.folder)
            self.config.write_text(yaml.safe_dump(values, sort_keys=False))
            self.env |= {"FRESHFEED_CONFIG": str(self.config), "FRESHFEED_HOME": str(self.path)}

    def start(self, *command):
        with self.log.open("a") as log:
            return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=self.env, stdout=log, stderr=log)

    def output(self):
        return self.log.read_text()

    def tail(self):
        return "\n".join([line[:300] for line in self.output().splitlines() if " INFO " not in line][-60:])


class Site(ExitStack):
    """Keeps every log, and the arguments of every process that it sees."""

    def __init__(self, folder, outside, jars):
        super().__init__()
        self.folder, self.outside, self.jars, self.numbers = folder, outside, jars, itertools.count()
        self.logs, self.arguments, self._master = folder / "logs", set(), None
        (self.logs / "events").mkdir(parents=True)
        over = threading.Event()
        threading.Thread(target=self._watch, args=[over], daemon=True).start()
        self.callback(over.set)

    def master(self):
        """Of two workers with a core each, which have neither the settings nor the certificates."""
        if not self._master:
            url = f"spark://127.0.0.1:{(port := free_port())}"
            master = self._daemon("master.Master", "--port", port)
            eventually(lambda: "ALIVE" in master.output(), 120)
            for number in range(2):
                self._daemon("worker.Worker", url, "-c", 1, "-m", "2g", "-d", self.logs / f"executors-{number}")
            eventually(lambda: master.output().count("Registering worker") == 2, 120)
            self._master = url
        return self._master

    @contextmanager
    def submitted(self, script, values, *arguments, master=None, ship_all=False, driver=None, jars=None):
        """A driver whose disk is gone afterwards. Unless all jars are shipped, they are installed on each machine."""
        driver = driver or Machine(self, Path(script).stem, values)
        conf = SMALL | {"spark.eventLog.enabled": "true", "spark.eventLog.dir": f"file:{self.logs / 'events'}"}
        conf |= {"spark.eventLog.compress": "false", "spark.scheduler.minRegisteredResourcesRatio": 1}
        conf |= {"spark.cores.max": 2}
        if ship_all:
            conf["spark.jars"] = ",".join(map(str, self.jars))
        else:
            installed = os.pathsep.join(map(str, jars or self.jars))
            conf |= {f"spark.{role}.extraClassPath": installed for role in ("driver", "executor")}
        command = [Path(driver.env["SPARK_HOME"], "bin/spark-submit"), "--master", master or self.master()]
        command += [part for name, value in conf.items() for part in ("--conf", f"{name}={value}")]
        driver.process = driver.start(*command, ROOT / script, *arguments)
        try:
            yield driver
        finally:
            end(driver.process)
            shutil.rmtree(driver.folder, ignore_errors=True)

    def submit(self, *arguments, code=0, **options):
        with self.submitted(*arguments, **options) as driver:
            assert driver.process.wait(900) == code, driver.tail()
        return driver.output()

    def leaks(self, *more):
        """Where any secret is to be found."""
        files = [*self.logs.rglob("*"), *(self.folder / "machines").rglob("*.log")]
        texts = {str(file): file.read_text("latin-1") for file in files if file.is_file() and file.suffix != ".jar"}
        texts["arguments"] = "\n".join(self.arguments)
        return [
            (place, each) for place, text in texts.items() for each in (*self.outside.secrets, *more) if each in text
        ]

    def _daemon(self, name, *arguments):
        machine = Machine(self, name.partition(".")[0])
        machine.env |= {"SPARK_DAEMON_MEMORY": "256m", "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
        program = [spark_home() / "bin/spark-class", f"org.apache.spark.deploy.{name}"]
        self.callback(end, machine.start(*program, "--host", "127.0.0.1", "--webui-port", 0, *arguments))
        return machine

    def _watch(self, over):
        while not over.wait(1):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    self.arguments.add(" ".join(process.cmdline()))
