"""End-to-end tests of `mesa runserver` in Chromium."""

import re
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import pytest

import fairveil

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

VIEWS = "Rounds", "Answer", "Population", "Scores", "Beliefs", "Agent", "Audit"
HEARTBEAT_INTERVAL_MS = 3000


@pytest.mark.parametrize(
    "entries",
    [
        {"Cost factor: female": "4"},
        {"Enforced by": "scorer", "Volume": "0.6", "duration: Most in a move": "3"},
        {"Scorer": "boosting", "credit_amount: Direction": "down", "Carry-over": "0.5"},
        {"Neighbours": "4", "Turnover": "0.2", "Capacity": "0.5", "Outcome of failure": "-0.1"},
    ],
)
def test_page_matches_cli_output(open_page, command, tmp_path, entries):
    tab = open_page("data=german&rounds=6").click_button("Step")
    previous_yaml = tab.download_file("scenario.yaml", tmp_path).read_text()
    for label, text in entries.items():
        tab.set_field(label, text)
        assert previous_yaml != (
            previous_yaml := tab.download_file("scenario.yaml", tmp_path).read_text()
        )
    assert (tab.round, tab.get_errors()) == (0, {})
    assert tab.click_button("Run to the end").round == 6
    assert command("run", "scenario.yaml", "--out", "out")[0] == 0
    for name in ("rounds.csv", "groups.csv"):
        assert (
            tab.download_file(name, tmp_path).read_bytes() == (tmp_path / "out" / name).read_bytes()
        )

    tab.page.locator("#round").fill("3")
    rows = fairveil.load("out").rounds.query("round == 3")
    for label, metric in (("DP gap", "dp_gap"), ("Welfare", "welfare"), ("Cost", "cost")):
        assert "\t".join([label, *(f"{value:.3f}" for value in rows[metric])]) in tab.get_text(
            "below"
        )
    cli_output = " ".join(command("run", "scenario.yaml", "--set", "rounds=3")[1].split())
    sentences = [
        line for line in tab.click_button("Answer").get_text("above").split("\n") if "(pfa)" in line
    ]
    assert len(sentences) == 1 and sentences[0] in cli_output
    for view in VIEWS[2:-1]:
        assert tab.click_button(view).evaluate_plot("plot.data.length") and not tab.get_text(
            "request-error"
        )


def test_play_pause_and_speed(open_page):
    tab = open_page("data=german&rounds=8", has_fake_clock=True)
    tab.page.select_option("#speed", "1")
    tab.click_button("Play").page.clock.fast_forward(1200)
    assert 1 <= (paused_round := tab.click_button("Pause").round) <= 4
    tab.page.clock.fast_forward(1200)
    assert tab.round == paused_round
    tab.page.select_option("#speed", "30")
    expect(tab.click_button("Play").page.locator("#status")).to_have_text("Round 8 of 8")
    assert tab.get_text("play") == "Play"


@pytest.mark.parametrize(("view", "name"), [("rounds", "private"), ("scores", "believed: eo")])
def test_zoom_and_hidden_trace_persist_across_rounds(open_page, view, name):
    tab = open_page(f"data=limited-places&view={view}")
    box, mouse = tab.page.locator("#chart .nsewdrag").first.bounding_box(), tab.page.mouse
    initial_range = tab.evaluate_plot("plot._fullLayout.xaxis.range")
    mouse.move(box["x"] + 30, box["y"] + 20)
    mouse.down()
    mouse.move(box["x"] + 200, box["y"] + 90, steps=3)
    mouse.up()
    legend_item = tab.page.locator("#chart .traces", has_text=name)
    legend_item.locator(".legendtoggle").click()
    hidden_names = "[...new Set(plot._fullData.filter(t => t.visible !== true).map(t => t.name))]"
    # Plotly hides the trace, and dims its legend item, only after the double-click delay.
    expect(legend_item).to_have_css("opacity", "0.5")
    zoomed_range = tab.evaluate_plot("plot._fullLayout.xaxis.range")
    assert zoomed_range[1] < initial_range[1] and tab.evaluate_plot(hidden_names) == [name]
    assert tab.click_button("Step").click_button("Run to the end").round == 40
    assert (tab.evaluate_plot("plot._fullLayout.xaxis.range"), tab.evaluate_plot(hidden_names)) == (
        zoomed_range,
        [name],
    )


def test_population_markers_update_and_open_agent_view(open_page):
    tab = open_page("data=word-of-mouth&view=population")
    agent_trace = "plot.data.find(trace => trace.customdata)"
    initial_x = tab.evaluate_plot(f"{agent_trace}.x")
    assert tab.click_button("Step").evaluate_plot(f"{agent_trace}.x") != initial_x
    assert {"hears", "accepted", "rejected", "believed: dp"} <= set(
        tab.evaluate_plot("plot.data.map(t => t.name)")
    )
    assert (
        len(set(tab.evaluate_plot(f"{agent_trace}.marker.symbol")))
        == len(set(tab.evaluate_plot(f"{agent_trace}.marker.color")))
        == 2
    )
    assert (
        len(set(tab.set_field("Colour by", "belief").evaluate_plot(f"{agent_trace}.marker.color")))
        > 2
    )
    tab.evaluate_plot(
        "Promise.allSettled(plot.getAnimations({subtree: true}).map(a => a.finished)).then(() => 0)"
    )
    box = tab.page.locator("#chart .trace:has(.point:nth-child(9)) .point").nth(8).bounding_box()
    tab.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    hover_text = tab.page.locator("#chart .hovertext").text_content()
    tab.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    agent, decision = re.match(r"(Agent [\d,]+): (\w+)", hover_text).groups()
    assert tab.get_text("above").startswith(f"{agent}, of ") and f"was {decision}" in tab.get_text(
        "above"
    )
    assert tab.set_field("Agent", "20000").get_errors() == {
        "Agent": "Give a number from 0 to 19,999."
    }


def test_earlier_round_shows_recorded_state(open_page):
    tab = open_page("data=mechanism-change&view=beliefs&round=19")
    assert "round 19 is dp" in tab.get_text("above")
    assert "round 20 is none" in tab.click_button("Step").get_text("above")
    expected = open_page("data=retraining&view=scores&round=5").evaluate_plot(
        "JSON.stringify(plot.data)"
    )
    tab = open_page("data=retraining&view=scores&round=12")
    assert tab.evaluate_plot("JSON.stringify(plot.data)") != expected
    tab.page.locator("#round").fill("5")
    assert tab.evaluate_plot("JSON.stringify(plot.data)") == expected


def test_controls_show_effective_values(open_page, tmp_path):
    tab = open_page("data=german&view=beliefs").set_field("True mechanism", "eop")
    assert tab.get_checked("Candidates") == ["none", "dp", "eo", "pp", "eop"]
    assert tab.set_checked("Candidates", "pp", False).get_checked("Candidates") == [
        "none",
        "dp",
        "eo",
        "eop",
    ]
    scenario = fairveil.load_scenario(tab.download_file("scenario.yaml", tmp_path))
    assert scenario.candidates == ("none", "dp", "eo", "eop")
    assert "is eop" in tab.set_checked("Regimes", "pfa", False).get_text("above")
    assert tab.set_field("Regime", "private").evaluate_plot("plot.data[0].name") == "none"
    assert "under eop, the true mechanism's, with seed 0" in tab.click_button("Audit").get_text(
        "above"
    )
    tab.set_field("Seed", "7").set_field("True mechanism", "none")
    assert "under dp, though the true mechanism is none, with seed 7" in tab.get_text("above")


@pytest.mark.parametrize("width", [390, 1440])
def test_invalid_entry_is_marked_and_other_entries_apply(open_page, width):
    tab = (
        open_page("data=german", width)
        .set_field("Noise", "0.3")
        .click_button("Step")
        .set_field("Noise", "-1")
    )
    ((label, message),) = tab.get_errors().items()
    assert label == "Noise" and message.endswith("keeps 0.3.") and "decision_m" not in message
    expect(tab.page.locator(".field-error")).to_be_in_viewport(ratio=1)
    assert tab.round == 1
    assert tab.set_field("Rounds", "7").get_text("status") == "Round 0 of 7"
    assert list(tab.get_errors()) == ["Noise"] and "Not applied: Noise" in tab.get_text(
        "run-errors"
    )
    assert tab.set_field("Noise", "0.2").get_errors() == {} and not tab.get_text("run-errors")


def test_settings_persist_across_reload_and_link(open_page):
    tab = (
        open_page()
        .set_field("Data set", "german")
        .set_field("Cost weight", "{lognormal: [8, 0.5]}")
    )
    tab.set_checked("Regimes", "private", False).set_checked("Mutable", "duration", False)
    table = tab.click_button("Step").click_button("Step").get_text("below")
    assert "private" not in table and "300 agents" in table
    tab.page.reload()
    for restored_tab in (tab, open_page(tab.query)):
        assert (restored_tab.get_text("below"), restored_tab.get_checked("Mutable")) == (
            table,
            ["credit_amount"],
        )
    assert "private" in tab.click_button("Restore the defaults").get_text("below")


def test_long_run_shows_progress_and_stops(open_page):
    tab = open_page("population.size=1000000&rounds=1000")
    tab.page.click("#end")
    expect(tab.page.locator("#status")).not_to_have_text("Round 0 of 1000")
    assert 0 < tab.click_button("Stop").round < 1000
    tab.page.click("#end")
    assert tab.click_button("Reset").round == 0


def test_every_view_is_keyboard_accessible(open_page):
    tab, selected_views = open_page("data=german"), []
    tab.page.focus("#round")
    for _ in VIEWS:
        tab.page.keyboard.press("Tab")
        tab.page.keyboard.press("Enter")
        selected_views.append(tab.wait_until_idle().page.inner_text("nav [aria-current=true]"))
    assert tuple(selected_views) == VIEWS
    tab.find_field("Seed").locator("input").fill("3")
    tab.page.keyboard.press("Enter")
    assert tab.wait_until_idle().page.evaluate("document.activeElement.name") == "seed"


def test_narrow_viewport_has_one_column_and_no_dragging(open_page):
    tab = open_page("data=german&round=2", 390)
    for view in VIEWS:
        assert tab.click_button(view).page.evaluate("document.documentElement.scrollWidth") == 390
        if view not in ("Answer", "Audit"):
            layout = tab.evaluate_plot("plot.layout")
            domains = [axis["domain"] for key, axis in layout.items() if key.startswith("xaxis")]
            assert layout["dragmode"] is False and {tuple(domain) for domain in domains} == {(0, 1)}


def test_server_sets_csp_and_rejects_cross_origin_requests(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert "default-src 'self'" in opener.open(server.url).headers["Content-Security-Policy"]
    for request in (
        urllib.request.Request(server.url, headers={"Host": "elsewhere.example"}),
        urllib.request.Request(f"{server.url}render", b"{}", {"Content-Type": "text/plain"}),
    ):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            opener.open(request)


def test_disconnection_is_reported_and_run_recovers(open_page, server):
    """This is last in the module, because the restart discards the server's cached fits."""
    tab = open_page("data=german&speed=2&decision_maker.noise=0.3", has_fake_clock=True)
    tab.click_button("Play").page.context.set_offline(True)
    expect(error := tab.page.locator("#request-error")).to_contain_text("does not answer")
    assert tab.get_text("play") == "Play"
    tab.page.context.set_offline(False)
    tab.page.clock.fast_forward(HEARTBEAT_INTERVAL_MS)
    expect(error).to_be_empty()
    table, url = tab.click_button("Step").get_text("below"), server.url
    server.stop_process()
    try:
        assert "does not answer" in tab.click_button("rounds.csv").get_text("request-error")
    finally:
        server.start_process(urlsplit(url).port)
    assert server.url == url
    tab.page.clock.fast_forward(HEARTBEAT_INTERVAL_MS)
    expect(error).to_be_empty()
    recovered_round = tab.round
    assert tab.get_text("below") == table
    assert tab.click_button("Step").round == recovered_round + 1
