"""The engine, which works out each of a report's figures once. It is light enough to run inside a job."""
