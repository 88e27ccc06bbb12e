from bench import int4


def test_a_small_packed_decoder_agrees_with_its_half_twin(device, tmp_path):
    config = int4.Config(1, 32, 256, 2, 1, 128, 512, 100)
    results = []
    for packed in False, True:
        int4.write_decoder(tmp_path / f"{packed}.onnx", config, packed, device)
        engine = int4.build(tmp_path / f"{packed}.onnx", device, effort=0)
        results.append(int4.measure(engine, int4.feeds_for(config, device), device))
    assert int4.report(*results)
    assert results[1].weight_bytes < results[0].weight_bytes / 2
