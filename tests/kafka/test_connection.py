"""Connection settings, and SASL over TLS on Apache Kafka."""

import json
from dataclasses import replace

import pytest

from featurestream import Connection, InputError
from tests.services.kafka import PASSWORD, USER
from tests.services.processes import WorkerProcess, run_featurestream

WDBC_ARGUMENTS = ["sample:wdbc", "--method", "conind", "--json"]
EXPECTED_SELECTION = ["worst texture", "worst perimeter", "worst concave points"]


@pytest.fixture
def secure_connection(kafka, kafka_node):
    return replace(
        kafka.connection,
        broker=kafka_node.secure_address,
        sasl_username=USER,
        sasl_password=PASSWORD,
        tls_ca=str(kafka_node.certificate),
    )


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_run_supports_sasl_over_tls(secure_connection, mechanism):
    connection = replace(secure_connection, sasl_mechanism=mechanism)
    arguments = "run", *WDBC_ARGUMENTS, "--broker", connection.broker
    result = run_featurestream(*arguments, connection=connection)
    assert json.loads(result.stdout)["selected"] == EXPECTED_SELECTION


def test_worker_supports_scram_and_debug_log_omits_password(secure_connection, tmp_path):
    connection = replace(secure_connection, sasl_mechanism="SCRAM-SHA-512")
    arguments = "replay", *WDBC_ARGUMENTS, "--job", "a", "--wait"
    with WorkerProcess(connection, tmp_path, "--log-level", "debug") as worker:
        result = run_featurestream(*arguments, connection=connection)
    assert json.loads(result.stdout)["selected"] == EXPECTED_SELECTION
    assert "aiokafka" in worker.read_output()
    assert PASSWORD not in worker.read_output()


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_authentication_error_is_reported_without_password(secure_connection, mechanism):
    connection = replace(secure_connection, sasl_mechanism=mechanism, sasl_password="not-valid")
    stderr = run_featurestream("worker", connection=connection, exit_code=2).stderr
    assert "authentication" in stderr.lower()
    assert "not-valid" not in stderr


def test_untrusted_certificate_is_rejected(secure_connection):
    connection = replace(secure_connection, tls_ca=None)
    assert "certificate" in run_featurestream("watch", connection=connection, exit_code=2).stderr


def test_hostname_mismatch_is_rejected(secure_connection):
    address = secure_connection.broker.replace("localhost", "127.0.0.1")
    connection = replace(secure_connection, broker=address)
    assert "certificate" in run_featurestream("watch", connection=connection, exit_code=2).stderr


def test_credentials_enable_tls_unless_explicitly_disabled():
    credentials = {"sasl_username": "user", "sasl_password": "secret"}
    assert Connection(**credentials).protocol == "SASL_SSL"
    plaintext_connection = Connection(**credentials, security_protocol="SASL_PLAINTEXT")
    assert plaintext_connection.create_ssl_context() is None
    assert "secret" not in repr(Connection(**credentials, tls_key_password="secret"))


def test_error_names_invalid_setting(monkeypatch):
    monkeypatch.setenv("FEATURESTREAM_SASL_USERNAME", "user")
    with pytest.raises(InputError, match="FEATURESTREAM_SASL_PASSWORD"):
        Connection.from_environment()
    monkeypatch.setenv("FEATURESTREAM_SASL_MECHANISM", "GSSAPI")
    with pytest.raises(InputError, match="sasl_mechanism"):
        Connection.from_environment()
    with pytest.raises(InputError, match="security_protocol"):
        Connection.from_environment(security_protocol="TLS", sasl_mechanism="PLAIN")
