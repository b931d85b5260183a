from anycomm.pytest_plugin import conformance_tests

test_conformance = conformance_tests("zmq", ranks=[2, 3])
