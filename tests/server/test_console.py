"""The console, in Chromium."""

import os
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlencode

import polars as pl
import pytest
from axe_playwright_python.sync_playwright import Axe
from planted import get_platform
from playwright.sync_api import expect, sync_playwright

import driprec
from driprec.datasets.synthetic import generate_platform

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE, DESKTOP = {"width": 390, "height": 800}, {"width": 1440, "height": 900}
VIEWS = {
    "overview": "How good are the suggestions?",
    "opportunities": "Map of paths",
    "opportunities?source=books&target=games": "Entry items",
    "users": "Find a user",
    "users?id=u1&add=books:1&find=a&max=5": "Added by you",
    "campaigns?budget=games=50&budget=films=20&explore=10": "Run it",
    "reports": "Reports",
    "reports?name=autumn.html": "Checks",
    "reports?name=tests/report.html": "Methods",
}
expect.set_options(timeout=120_000)  # the planning process has a low priority


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """Fails on any console error, other than the browser's line for an expected failed request."""
    page, errors, urls = browser.new_page(viewport=DESKTOP), [], []
    page.expects_failed_requests = False
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not [text for text in errors if not (page.expects_failed_requests and "Failed to load resource" in text)]
    assert all(re.fullmatch(r"(blob:)?http://127\.0\.0\.1:\d+/[^?]*|data:.*", url) for url in urls)


def wait_for_content(page):
    expect(page.get_by_role("heading", level=1)).to_be_visible()
    expect(page.locator(".loading")).to_have_count(0)


def open_view(page, server, view, **parameters):
    page.goto(f"{server.url}/#/{view}" + f"?{urlencode(parameters, doseq=True)}" * bool(parameters))
    page.evaluate("new Promise(requestAnimationFrame)")
    wait_for_content(page)


def assert_usable(page):
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    violations = page.evaluate("axe.run({ resultTypes: ['violations'] }).then((result) => result.violations)")
    assert [(violation["id"], violation["nodes"][0]["html"]) for violation in violations] == []
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def assert_suggestions(page, frame):
    expect(page.locator(".suggestions .title")).to_have_text(frame["title"].to_list())


def get_card(page, title):
    return page.get_by_role("region", name=title)


@pytest.mark.parametrize(("viewport", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")], ids=["desktop", "phone"])
def test_every_view_is_accessible_and_fits_the_screen(page, server, viewport, scheme):
    page.set_viewport_size(viewport)
    page.emulate_media(color_scheme=scheme)
    for view, heading in VIEWS.items():
        open_view(page, server, view)
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)
        assert_usable(page)


def test_every_view_has_an_error_state_that_can_be_retried(page, server):
    page.expects_failed_requests = True
    open_view(page, server, "missing")
    expect(page.get_by_role("heading")).to_have_text("Page not found")
    page.route(re.compile("/(explorer|v1)/"), lambda route: route.fulfill(status=502, body="Bad gateway"))
    for view in list(VIEWS)[1:]:
        open_view(page, server, view)
        expect(page.get_by_role("alert").first).to_contain_text("status 502")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("status 502")
    page.unroute_all()
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Evaluation")


def test_overview_states_the_accuracy_in_words(page, server, model):
    open_view(page, server, "")
    ratio = model.info.validation.ndcg / model.info.validation.popularity_ndcg
    expect(page.locator(".headline")).to_contain_text(f"{ratio:.1f} times as high as a most-popular list")
    expect(get_card(page, "Needs attention")).to_contain_text("before the model was trained")
    expect(get_card(page, "Domains").get_by_role("rowheader")).to_have_count(3)


def test_heat_map_leads_to_a_path_its_users_and_a_plan(page, server, model):
    path = model.state.paths.filter(source="films", target="games").row(0, named=True)
    open_view(page, server, "opportunities")
    get_card(page, "Map of paths").get_by_role("link", name="films → games").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("From films to games")
    expect(get_card(page, "Entry items")).to_contain_text(path["entry_items"][0]["title"])
    expect(get_card(page, "Users left to invite")).to_contain_text(f"1–10 of {path['left_to_invite']}")
    user = (link := get_card(page, "Users left to invite").get_by_role("link").first).inner_text()
    link.click()
    assert_suggestions(page, model.recommend([user], domains="games", k=10))
    page.go_back()
    page.get_by_role("link", name="Plan a campaign for games").click()
    expect(page.get_by_label("Invite to")).to_have_value("games")


def test_rules_are_in_the_url_and_survive_reload_and_back(page, server, model, books_users):
    user = books_users[0]
    open_view(page, server, "users", id=user)
    page.get_by_text("Try rules").click()
    rules = {"k": 10}
    for label, option, rule in [
        ("List length", "5", {"k": 5}),
        ("Favour", "games", {"weights": {"games": 3}}),
        ("At least, per domain", "2", {"min_per_domain": {"films": 2, "games": 2}}),
        ("At most, per domain", "2", {"max_per_domain": 2}),
    ]:
        page.get_by_label(label).select_option(option)
        rules |= rule
        assert_suggestions(page, expected := model.recommend([user], **rules))
    page.get_by_role("button", name="Hide").first.click()
    without_first = model.recommend([user], **rules, deny=expected.select("domain", "item")[:1])
    assert_suggestions(page, without_first)
    page.reload()
    assert_suggestions(page, without_first)
    page.go_back()
    assert_suggestions(page, expected)
    page.get_by_role("button", name="Reset rules").click()
    assert_suggestions(page, model.recommend([user], k=10))


def test_failed_request_shows_no_earlier_user_and_its_error_stays_in_view(page, server, books_users):
    page.expects_failed_requests = True
    page.set_viewport_size(PHONE)
    open_view(page, server, "users", id=books_users[0])
    page.evaluate("scrollTo(0, 2000)")
    page.route(re.compile("/(explorer/history|v1/)"), lambda route: route.abort())
    open_view(page, server, "users", id=books_users[1])
    expect(page.get_by_role("alert").first).to_be_in_viewport()
    expect(page.locator(".title, .bar")).to_have_count(0)
    page.get_by_label("Search items").fill("a")  # a later request that succeeds
    expect(page.get_by_role("list", name="Matching items")).to_be_visible()
    expect(page.get_by_role("alert").filter(has_text="cannot be reached")).to_have_count(3)


def test_hung_request_shows_no_earlier_data_and_times_out(page, server, model, books_users):
    page.clock.install()
    open_view(page, server, "users", id=books_users[0])
    page.route("**/v1/recommend", lambda route: None)
    with page.expect_request("**/v1/recommend"):
        page.get_by_label("Suggest from").select_option("games")
    expect(get_card(page, "What to offer").get_by_role("status")).to_have_text("Loading…")
    expect(page.locator(".suggestions")).to_have_count(0)
    page.clock.fast_forward(16_000)
    expect(page.get_by_role("alert")).to_contain_text("did not answer within 15 seconds")
    page.unroute_all()
    page.get_by_role("button", name="Try again").click()
    assert_suggestions(page, model.recommend([books_users[0]], domains="games", k=10))


def test_added_items_are_apart_from_the_history_and_do_not_carry_over(page, server, model, books_users):
    open_view(page, server, "users", id=books_users[0], find="games")
    history = get_card(page, "History").inner_text()
    page.get_by_role("button", name="Add").first.click()
    expect(page.get_by_role("list", name="Added by you").get_by_role("listitem")).to_have_count(1)
    expect(page.get_by_text("These are not their real suggestions")).to_be_visible()
    assert get_card(page, "History").inner_text() == history
    page.get_by_role("link", name="All users").click()
    page.get_by_label("User id").fill(books_users[1])
    page.keyboard.press("Enter")
    assert_suggestions(page, model.recommend([books_users[1]], k=10))
    expect(page.get_by_text("Added by you")).to_have_count(0)
    expect(page.get_by_text("Unknown user")).to_have_count(0)


def test_unknown_id_is_called_unknown(page, server):
    open_view(page, server, "users")
    page.get_by_label("User id").fill("nobody")
    expect(page.get_by_text("No user matches")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_text("Unknown user")).to_be_visible()
    expect(page.locator(".reason").first).to_contain_text("Popular in")


def test_double_click_adds_or_removes_one_item(page, server):
    open_view(page, server, "users", new=1, find="books", add=["films:1", "films:2"])
    added = page.get_by_role("list", name="Added by you").get_by_role("listitem")
    page.get_by_role("button", name="Add").first.dblclick(delay=50)
    expect(added).to_have_count(3)
    page.get_by_role("button", name="Remove").first.dblclick(delay=50)
    expect(added).to_have_count(2)
    assert page.url.count("add=") == 2


def test_domain_chosen_right_after_typing_an_id_takes_effect(page, server, model):
    open_view(page, server, "users")
    page.get_by_label("User id").press_sequentially("12")
    page.get_by_label("Has tried").select_option("games")
    users = model.state.users.filter(model.state.histories.tried[:, 2])
    expect(page.get_by_role("rowheader")).to_have_text([user for user in users if "12" in user][:15])


def test_figures_are_labelled_and_no_reason_is_blank(page, server, model):
    lists = model.recommend(k=50, explain=True)
    user = lists.filter(pl.col("reason_1_item").is_null(), basis="history")["user"][0]
    open_view(page, server, "users", id=user, k=50)
    rows = lists.filter(user=user)
    reasons = ["A general pick" if title is None else f"Because of {title}" for title in rows["reason_1_title"]]
    expect(page.locator(".reason")).to_contain_text(reasons)
    expect(page.locator(".score").first).to_have_text(re.compile(r"[\d.]+% pick chance"))
    expect(get_card(page, "What to offer")).to_contain_text("how likely they are to pick this very item")
    preferences = get_card(page, "Which domain next?")
    headers = ["Domain", "Share of interest", f"Chance within {model.info.horizon_days} days"]
    expect(preferences.get_by_role("columnheader")).to_have_text(headers)
    expect(preferences).to_contain_text("so its order can differ")


def test_users_histories_and_matches_can_be_paged_to_the_end(page, server, model):
    open_view(page, server, "users", order="activity")
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_text(f"16–30 of {model.info.users}")).to_be_visible()
    page.go_back()
    expect(page.get_by_text(f"1–15 of {model.info.users}")).to_be_visible()
    page.get_by_role("rowheader").first.get_by_role("link").click()
    history, count = get_card(page, "History"), model.state.histories.sizes.max()
    assert count > 50
    for start in range(11, count + 1, 10):
        expect(history.get_by_role("button", name="Next")).to_be_enabled()
        history.get_by_role("button", name="Next").press("Enter")
        expect(history).to_contain_text(f"{start}–{min(start + 9, count)} of {count}")
    expect(history.get_by_role("button", name="Next")).to_be_focused()
    page.get_by_label("Search items").fill("games")
    for start in (6, 11):
        get_card(page, "What if").get_by_role("button", name="Next").click()
        expect(get_card(page, "What if")).to_contain_text(f"{start}–{start + 4} of ")


def test_history_is_composed_by_keyboard_and_markup_stays_text(page, server, model, markup):
    page.set_viewport_size(PHONE)
    open_view(page, server, "users")
    for key in ("Tab", "Enter"):  # the focus starts on the heading
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="A made-up user")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.type("<B>bold books")
    expect(page.locator(".items .title")).to_have_text([markup.title])
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expected = model.recommend(history=[{"domain": "books", "item": "1"}], k=10)
    assert markup.title in expected["title"]
    assert_suggestions(page, expected)
    expect(page.locator(".reason").first).to_have_text(f"Because of {markup.title}")
    expect(page.locator("img, b, i")).to_have_count(0)

    open_view(page, server, "users", search="<i>")
    page.get_by_role("rowheader").get_by_role("link").click()
    page.reload()
    assert_suggestions(page, model.recommend([markup.user], k=10))
    expect(page.locator("img, b, i")).to_have_count(0)


def test_wrong_keys_are_reported_and_the_right_one_opens_the_linked_view(page, keyed_server):
    page.expects_failed_requests = True
    for key in ("ключ", "wrong"):
        page.goto("about:blank")
        open_view(page, keyed_server, "users", id="u1")
        expect(page.get_by_role("alert")).to_have_count(0)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    assert_usable(page)
    page.get_by_label("API key").fill(keyed_server.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("User u1")
    assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]


def test_plan_is_downloaded_with_its_opt_outs_and_never_without_them(page, server, books_users, markup, drip):
    Path("opt-outs.csv").write_text("\n".join(["user", *books_users[3:]]))
    open_view(page, server, "campaigns")
    page.get_by_label("Invite to").select_option("games")
    page.get_by_label("Messages", exact=True).fill("80")
    page.get_by_role("button", name="Add a domain").click()
    page.get_by_label("Value of an adopter").last.fill("2")
    page.get_by_label("Campaign name").fill(markup.title)
    page.get_by_label("Control group").fill("7.3")
    page.get_by_label("Opt-out list").set_input_files("opt-outs.csv")
    expect(page.get_by_label("Opt-out list")).to_have_count(0)
    page.get_by_role("button", name="Preview the plan").click()
    expect(page.get_by_role("heading", name=f"Campaign {markup.title}")).to_be_in_viewport()
    expect(page.locator("img, b")).to_have_count(0)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    command = page.locator("pre").inner_text()
    assert "--budget games=80 --budget books=1000 --value books=2.0 --max-messages 1 --control 0.073" in command
    assert "--exclude opt-outs.csv" in command
    assert drip(*shlex.split(command)[1:])[0] == 0
    assert download.value.path().read_bytes() == Path(download.value.suggested_filename).read_bytes()

    page.get_by_label("Control group").fill("10")
    expect(page.get_by_role("button", name="Download")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Campaign name")).to_have_value(markup.title)
    page.get_by_role("button", name="Preview the plan").click()
    expect(page.get_by_text("A link does not carry the opt-out list")).to_be_visible()
    page.get_by_label("Opt-out list").set_input_files("opt-outs.csv")
    expect(page.get_by_label("Opt-out list")).to_have_count(0)
    page.get_by_role("button", name="Preview the plan").click()
    expect(page.locator("pre")).to_have_text(command)


def test_unusable_opt_out_list_stops_the_plan_in_the_words_of_the_form(page, server, tmp_path):
    page.expects_failed_requests = True
    (tmp_path / "emails.csv").write_text("user\nann@example.com\n")
    (tmp_path / "large.csv").touch()
    os.truncate(tmp_path / "large.csv", 11_000_000)
    open_view(page, server, "campaigns")
    page.get_by_label("Opt-out list").set_input_files(tmp_path / "large.csv")
    expect(page.get_by_role("alert")).to_contain_text("limit of 10 MB")
    page.get_by_role("button", name="Preview the plan").click()
    assert "budget" not in page.url
    page.get_by_label("Opt-out list").set_input_files(tmp_path / "emails.csv")
    expect(page.get_by_label("Opt-out list")).to_have_count(0)
    page.get_by_role("button", name="Preview the plan").click()
    expect(page.get_by_role("alert")).to_contain_text("No id in the opt-out list matches")


def test_evaluation_is_explained_and_shows_its_deciding_column_on_a_phone(page, server, reports_directory):
    page.set_viewport_size(PHONE)
    open_view(page, server, "reports")
    page.get_by_role("link", name="Evaluation").click()
    expect(page.locator(".report")).to_contain_text("NDCG@20 (N@20) scores a list")
    expect(page.locator(".report")).to_contain_text(re.compile(r"als: \w"))
    expect(page.locator(".verdict")).to_contain_text(
        re.compile(r"by 0\.\d+, .*interval over users \+0\.\d+ to \+0\.\d+")
    )
    box = page.get_by_role("columnheader", name="N@20").first.bounding_box()
    assert box["x"] + box["width"] < PHONE["width"]
    assert page.locator("figure img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes() == (reports_directory / "tests" / "report.html").read_bytes()


def test_active_content_of_an_edited_report_is_dropped(
    page, serve_model, model_file, reports_directory, tmp_path, markup
):
    inserted = '<script>document.title = "ran"</script><img src="/health" alt=""><p contenteditable><a href="/">x</a>'
    text = (reports_directory / "autumn.html").read_text()
    (tmp_path / "edited.html").write_text(text.replace("</main>", f"{inserted}</main>"))
    open_view(page, serve_model(model_file, reports=tmp_path), "reports", name="edited.html")
    expect(page).to_have_title(f"Campaign {markup.title} – driprec")
    expect(page.locator("main :is(script, [contenteditable], [src='/health'], .report a)")).to_have_count(0)


def test_replaced_model_is_announced(page, serve_model, model_file, other_model_file, tmp_path):
    server = serve_model(path := Path(shutil.copy(model_file, tmp_path)))
    open_view(page, server, "overview")
    old_name = server.fetch_json("/v1/model")["model"]
    shutil.copy(other_model_file, path)
    while server.fetch_json("/v1/model")["model"] == old_name:
        page.wait_for_timeout(100)
    page.get_by_role("link", name="Opportunities").click()
    page.get_by_role("button", name="Refresh").click()
    expect(page.get_by_role("columnheader", name="Overlap")).to_be_visible()
    expect(page.get_by_role("button", name="Refresh")).to_have_count(0)


def test_empty_states_name_the_missing_data(page, serve_model, tmp_path):
    server = serve_model(Path(__file__).parents[1] / "runtime" / "formats" / "v1-no-users.drip", reports=tmp_path)
    for view, text in {
        "overview": "The model stores no users",
        "opportunities": "This model has no paths",
        "opportunities?source=books&target=games": "This model has no such path",
        "users": "This model stores no users",
        "campaigns": "There is nobody to invite",
        "reports": "No reports yet",
    }.items():
        open_view(page, server, view)
        expect(page.get_by_text(text)).to_be_visible()


@pytest.mark.parametrize("domain_count", [2, 100])
def test_views_handle_2_and_100_domains_with_markup_in_names(page, serve_model, tmp_path, markup, domain_count):
    events = (get_platform() if domain_count == 2 else generate_platform(1500, 2400, 100, adoption_rate=8)).events
    names = dict(zip(events["domain"].unique().sort(), [f"{markup.title} a:b=c%3A", "__proto__"], strict=False))
    events = events.filter(pl.col("domain").is_in(list(names)) | (domain_count > 2))
    events = events.with_columns(pl.col("domain").replace(names))
    model = driprec.fit(events, effort="fast", device="cpu", config={"drip": {"epochs": 1}})
    model.save(tmp_path / "model.drip")
    server, (source, target) = serve_model(tmp_path / "model.drip"), names.values()
    page.set_viewport_size(PHONE)
    for view, parameters, text in [
        ("overview", {}, f"in {domain_count} domains"),
        ("opportunities", {}, "These are the 30 largest domains" if domain_count > 2 else "Map of paths"),
        ("opportunities", {"source": source, "target": target}, f"Plan a campaign for {target}"),
        ("campaigns", {"budget": [f"{source}=5", f"{target}=5"]}, "to 10 users"),
        ("reports", {}, "Reports are not set up"),
        ("users", {"new": 1, "find": "bold"}, "What to offer"),
    ]:
        open_view(page, server, view, **parameters)
        expect(page.get_by_text(text)).to_be_visible()
        expect(page.locator("[role=alert], img, b")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.get_by_role("button", name="Add").first.click()
    expect(get_card(page, "Which domain next?")).to_contain_text(f"Already tried:{source}")
