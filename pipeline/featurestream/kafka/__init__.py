"""Kafka clients built on librdkafka: configuration, admin, consumer and producer."""
