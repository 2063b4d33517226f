from tomoscope.core.protocol import PatProtocol, Phase


def test_loaded_protocol_round_trips_through_the_form(open_window, tmp_path):
    path = tmp_path / "kinetics.yaml"
    path.write_text(
        "wavelengths_nm: [700, 850.5]\nprojections: 64\n"
        "schedule:\n- {frames: 3}\n- {frames: 20, interval_s: 0.25, after_injection: true}\n"
    )
    driver = open_window("sim-pat")
    driver.window.open_path(path)
    protocol: PatProtocol = driver.window.setup_page.protocol_form.parse_protocol()
    assert protocol.wavelengths_nm == (700, 850.5)
    assert protocol.projections == 64
    assert protocol.frames == 23
    assert protocol.phases == (Phase(frames=3), Phase(frames=20, interval_s=0.25, after_injection=True))


def test_heights_repeats_and_spectra_round_trip_through_the_form(open_window, tmp_path):
    spectrum_path = tmp_path / "my agent.csv"
    driver = open_window("sim-pat")
    form = driver.window.setup_page.protocol_form
    protocol = PatProtocol(heights_mm="10:29.5:0.5", repeats=4, spectra=("Hb", "HbO2", str(spectrum_path)))
    form.set_protocol(protocol)
    assert form.settings_form.editors["heights_mm"].text() == "10:29.5:0.5"
    assert form.parse_protocol() == protocol
    form.set_protocol(protocol.copy_with(heights_mm=(30, 20, 10, 0)))
    assert form.parse_protocol().heights_mm == (30, 20, 10, 0)
