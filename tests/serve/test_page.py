"""The page, in headless Chromium, against a real server that has a key. Routing makes that server slow, hung or cut."""

import inspect
import json
import re
import shutil
import types
from pathlib import Path

import diffusers
import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.datastructures import Headers

from seqpar.serve.access import Access
from seqpar.serve.descriptions import most_files
from tests.serve.support import KEY, QUICK, SLOW, png, until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no browser is installed; install Debian's chromium package")
expect.set_options(timeout=120_000)

SMALL = QUICK | {"width": 48, "height": 32}
EVERYTHING = re.compile(r"/health|/v1/")
CREATE = re.compile(r"/v1/videos$")
LIST = re.compile(r"/v1/videos\?")
CLIP = re.compile(r"/content$")
MODELS = re.compile(r"/v1/models$")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
def locked_page(browser, server):
    """At a phone's width, asking for the key. It must raise no error, and ask nothing of any other host."""
    page, errors, urls = browser.new_page(viewport={"width": 360, "height": 740}), [], []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    page.clock.install()  # time passes as usual, until a test skips some or stops it
    page.goto(server.url)
    yield page
    width = page.evaluate("document.documentElement.scrollWidth")
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert width <= 360
    assert not errors and all(url.startswith((f"{server.url}/", "blob:", "data:")) for url in urls)


@pytest.fixture
def page(locked_page):
    give_key(locked_page)
    expect(locked_page.locator("#prompt")).to_be_focused()
    return locked_page


def give_key(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("the keyboard cannot reach it")


def fill(page, values):
    page.locator("#settings-box").evaluate("box => box.open = true")
    for name, value in values.items():
        page.locator(f"#request [name={name}]").fill(str(value))


def choose(page, name, field="input_reference"):
    page.locator(f"[name={field}]").set_input_files({"name": name, "mimeType": "image/png", "buffer": png()})


def drop(page, *names):
    make = """([names, bytes]) => {
        const dropped = new DataTransfer();
        for (const name of names) dropped.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"}));
        return dropped;
    }"""
    dropped = page.evaluate_handle(make, [names, list(png())])
    page.locator(".drop").first.dispatch_event("drop", {"dataTransfer": dropped})


def generate(page, server):
    """Press Generate, and return the job that this makes once it is done."""
    with page.expect_response(CREATE) as sent:
        button(page, "Generate").click()
    assert sent.value.ok, page.locator("#error").text_content()
    return server.finished(server.client.videos.list().data[0])


def card_of(page, video):
    return page.locator(f"#finished [data-id={video.id}]")


def requests_to(page, pattern):
    """A list that grows with each such request."""
    seen = []
    page.on("request", lambda request: seen.append(request) if pattern.search(request.url) else None)
    return seen


def hang(page, pattern):
    """Requests get no answer. Returns a list that grows with their routes."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))
    return routes


def wait_for(page, condition):
    until(lambda: page.evaluate("0") or condition())  # Playwright hands over its events only during a call


def change_answers(page, pattern, change):
    def handle(route):
        response = route.fetch()
        answer = response.json()
        for item in answer.get("data", ()):
            change(item)
        route.fulfill(response=response, json=answer)

    page.route(pattern, handle)


def as_image_model(card):
    """The server's image routes work with its video model too, so only the card needs to change."""
    fields = card["fields"]
    fields["image"] = fields.pop("input_reference")
    for name in ("num_frames", "fps", "crf"):
        del fields[name]
    card |= {"id": "stills", "makes": "image"}


def stop_clock(page):
    """The page's timers stand still, so that the presses that follow are close together on any machine."""
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)


def middle_of(target):
    target.evaluate("element => element.scrollIntoView({block: 'end'})")
    box = target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_by_keyboard_from_the_key_to_a_clip_that_plays_and_is_made_again(locked_page, server):
    page = locked_page
    give_key(page)
    expect(page.locator("#prompt")).to_be_focused()
    tab_to(page, page.get_by_label("Prompts that this model knows"))
    page.keyboard.press("ArrowDown")
    prompt = page.locator("#prompt").input_value()
    tab_to(page, page.get_by_text("Settings", exact=True))
    page.keyboard.press("Enter")
    for name, text in {"seed": 2**62 + 1, "num_frames": 5, "num_inference_steps": 2, "loras:style": 0.5}.items():
        tab_to(page, page.locator(f"[name='{name}']"))
        page.keyboard.insert_text(str(text))
    tab_to(page, button(page, "Generate"))
    page.keyboard.press("Enter")

    button(page, "Play").press("Enter")
    video = page.locator("#finished video")
    expect(video).to_be_focused()
    played = video.evaluate("async video => (await video.play(), [video.videoWidth, video.duration])")
    assert played == [80, pytest.approx(5 / 16, abs=0.01)]
    page.reload()
    button(page, "Use these settings").press("Enter")
    expect(page.locator("#form-note")).to_be_empty()
    page.keyboard.press("Control+Enter")
    expect(video).to_have_count(2)
    first, second = server.client.videos.list()
    assert (first.prompt, first.seed, first.settings["loras"]) == (prompt, 2**62 + 1, [{"name": "style", "scale": 0.5}])
    assert server.download(first) == server.download(second)


def test_a_key_in_any_script_is_sent_as_the_server_reads_it_and_can_be_corrected(locked_page):
    page = locked_page
    key = "ключ\N{RIGHT SINGLE QUOTATION MARK}"
    expect(page.get_by_label("API key")).to_be_focused()
    page.evaluate("""() => {
        const set = XMLHttpRequest.prototype.setRequestHeader;
        XMLHttpRequest.prototype.setRequestHeader = function (name, value) {
            set.call(this, name, (window.sentHeader = value));
        };
    }""")
    give_key(page, key)
    expect(page.get_by_text("That key was not accepted")).to_be_visible()
    expect(page.locator("#health")).to_be_empty()
    assert Access(key).refusal(Headers({"authorization": page.evaluate("sentHeader")})) is None
    give_key(page)
    expect(page.locator("#prompt")).to_be_focused()


def test_a_clip_from_an_image_is_made_again_or_the_page_asks_for_the_image(page, server):
    drop(page, "a.png", "b.png")
    expect(page.locator("#error")).to_have_text("Image takes one file with this model, not 2.")
    expect(page.locator("[name=input_reference]")).to_have_js_property("multiple", False)
    drop(page, "<b>a.png")
    expect(page.locator(".drop img")).to_be_visible()
    fill(page, SMALL)
    made = generate(page, server)
    card = card_of(page, made)
    expect(card.locator(".inputs")).to_have_text("Image: <b>a.png")

    choose(page, "another.png")
    button(card, "Use these settings").click()  # this tab has sent the image, so it puts that back
    again = generate(page, server)
    assert again.inputs == {"input_reference": ["<b>a.png"]} and server.download(again) == server.download(made)

    page.reload()
    sent = requests_to(page, CREATE)
    choose(page, "another.png")
    button(card, "Use these settings").click()
    expect(page.locator(".drop .note")).to_have_text("To make the same result, choose <b>a.png.")
    button(page, "Generate").click()
    expect(page.locator("#error")).to_contain_text("Image: these settings need <b>a.png")
    assert not sent
    choose(page, "<b>a.png")
    assert server.download(generate(page, server)) == server.download(made)

    button(card, "Use these settings").click()
    button(page, "Go without").click()
    assert generate(page, server).inputs == {}


def test_a_clients_clip_is_made_again_with_what_no_control_can_hold_and_no_image_left_over(page, server):
    settings = {"negative_prompt": "", "loras": [], "seed": 0}
    _, record = server.post(QUICK | settings | {"size": "48x32", "prompt": "a red circle\nmoving\r\nup"})
    made = server.finished(server.client.videos.retrieve(record["id"]))
    choose(page, "left-over.png")
    button(card_of(page, made), "Use these settings").click()
    expect(page.locator("#known")).to_have_value("")
    again = generate(page, server)
    assert (again.prompt, again.inputs) == (made.prompt, {}) and settings.items() <= again.settings.items()
    assert server.download(again) == server.download(made)

    page.locator("#prompt").fill("a green square moving up")
    expect(page.locator("#known")).to_have_value("a green square moving up")
    button(page, "Use the defaults").click()
    fill(page, SMALL)
    edited = generate(page, server)
    assert edited.prompt == "a green square moving up" and not {"negative_prompt", "loras"} & edited.settings.keys()


def test_the_page_says_why_a_record_may_not_make_the_same_clip(page, server):
    def as_of_another_server(record):
        del record["inputs"]
        record["model"] = "earlier"
        record["settings"] |= {"loras": [{"name": "gone"}], "true_cfg_scale": 2}

    change_answers(page, LIST, as_of_another_server)
    page.reload()
    server.create()
    button(page, "Use these settings").click()
    note = page.locator("#form-note").text_content()
    assert "the model earlier" in note and "True CFG scale, LoRA gone" in note and "from an image" in note


def test_progress_and_a_double_click_on_cancel_which_ends_one_job_and_keeps_the_focus_nearby(page, server):
    markup = "<img src=x onerror=alert(1)><b>" + "w" * 150
    running = server.create(SLOW, prompt=markup)
    waiting = [server.create(SLOW) for _ in range(3)]
    cards = page.locator("#queue li")
    expect(cards).to_have_count(4)
    expect(cards.first.locator(".prompt")).to_have_text(markup)
    assert page.locator("#queue b, #queue img").count() == 0
    expect(cards.first.locator("progress")).not_to_have_attribute("value", "0")

    stop_clock(page)
    place = middle_of(button(cards.nth(1), "Cancel"))
    scrolled = page.evaluate("scrollY")
    asked = requests_to(page, re.compile(f"{CREATE.pattern}|{waiting[1].id}"))
    page.mouse.click(*place)
    expect(cards).to_have_count(3)
    expect(cards.nth(1)).to_be_focused()
    assert page.evaluate("scrollY") == scrolled > 0
    page.keyboard.press("Enter")
    page.clock.run_for(200)
    page.mouse.click(*place)
    expect(button(cards.nth(1), "Cancel")).to_be_focused()  # so the click did land on the next job's button
    page.clock.resume()
    expect(button(cards.nth(1), "Cancel")).to_be_enabled()
    page.mouse.down(click_count=2)  # as from someone whose double clicks are slow
    page.mouse.up(click_count=2)

    button(cards.nth(2), "Cancel").click()
    expect(cards).to_have_count(2)
    assert not asked and [video.id for video in server.client.videos.list()] == [waiting[1].id, running.id]


def test_cancel_keeps_a_clip_that_finished_since_the_last_poll(page, server):
    change_answers(page, LIST, lambda record: record.update(status="in_progress"))
    made = server.finished(server.create())
    button(page, "Cancel").click()
    expect(page.locator("#error")).to_contain_text("its clip was kept")
    assert server.download(made)


def test_generate_sends_one_job_however_it_is_pressed_and_says_so(page, server):
    fill(page, SMALL)
    sent = requests_to(page, CREATE)
    place = middle_of(button(page, "Generate"))
    stop_clock(page)
    page.mouse.click(*place)
    expect(page.locator("#sent")).to_have_text("The job was sent.")
    page.clock.run_for(200)
    page.mouse.click(*place)
    page.clock.resume()

    slow = hang(page, CREATE)
    button(page, "Generate").click()
    wait_for(page, lambda: slow)
    page.clock.fast_forward(5000)
    expect(page.locator("#sent")).to_contain_text("Sending")
    page.mouse.click(*middle_of(button(page, "Generate")))
    page.locator("#prompt").press("Control+Enter")
    page.locator("[name=seed]").press("Enter")
    slow[0].continue_()
    expect(page.locator("#finished li")).to_have_count(2)
    assert len(sent) == 2


def test_after_a_lost_answer_the_page_says_whether_the_job_arrived(page, server):
    fill(page, SMALL)
    generate(page, server)  # an earlier job with the same prompt is not taken for the one in question
    page.route(CREATE, lambda route: route.abort(), times=1)
    button(page, "Generate").click()
    expect(page.locator("#sent")).to_contain_text("has not reached the queue")

    page.route(CREATE, lambda route: (route.fetch(), route.abort()), times=1)
    button(page, "Generate").click()
    expect(page.locator("#finished li")).to_have_count(2)
    expect(page.locator("#sent")).to_have_text("The job was sent.")
    expect(page.locator("#error")).to_be_empty()


def test_an_error_uses_the_forms_labels_and_goes_to_its_control(page, server):
    assert not [x for x in page.locator("[title]").evaluate_all("all => all.map(x => x.title)") if "--" in x]
    seed = page.locator("[name=seed]")
    for text, message in (("1.5", "^Seed: "), ("-1", "^Seed must ")):  # the browser's check, and the server's
        fill(page, {"seed": text})
        page.get_by_text("Settings", exact=True).click()
        button(page, "Generate").click()
        expect(page.locator("#error")).to_have_text(re.compile(message))
        expect(seed).to_be_focused()
        expect(seed).to_be_in_viewport()

    seed.fill("")
    page.locator("[name=input_reference]").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no"})
    button(page, "Generate").click()
    expect(page.locator("#error")).to_have_text(re.compile("^Image is not an image"))
    button(page, "Dismiss").click()
    expect(page.locator("#error")).to_be_empty()


def test_an_outage_is_seen_from_anywhere_and_its_notices_go_when_it_ends(page, server):
    fill(page, SMALL)
    card = card_of(page, server.create())
    button(card, "Delete").scroll_into_view_if_needed()
    page.route(EVERYTHING, lambda route: route.abort())
    button(card, "Delete").click()
    for notice in (page.locator("#error"), page.locator("#health")):
        expect(notice).to_contain_text("cannot be reached")
        expect(notice).to_be_in_viewport(ratio=1)
    expect(page.locator("#prompt")).not_to_be_in_viewport()

    page.unroute(EVERYTHING)
    hung = hang(page, EVERYTHING)
    wait_for(page, lambda: hung)
    page.clock.fast_forward(15_000)
    expect(page.locator("#health")).to_contain_text("has not answered for 15 s")
    page.unroute(EVERYTHING)
    page.route("**/health", lambda route: route.fulfill(status=503, json={"status": "storage_full"}))
    expect(page.locator("#health")).to_contain_text("disk is full")
    page.unroute("**/health")
    expect(page.locator("#health")).to_be_empty()
    expect(page.locator("#error")).to_be_empty()


def test_a_clip_is_fetched_only_when_it_is_asked_for_and_again_if_that_is_cut(page, server):
    clips = requests_to(page, CLIP)
    page.route(re.compile("thumbnail"), lambda route: route.abort(), times=1)
    made = server.create()
    card = card_of(page, made)
    expect(card.locator("video")).to_have_attribute("poster", re.compile("^blob:"))
    assert not clips

    page.route(CLIP, lambda route: route.abort())
    button(card, "Play").click()
    expect(card.locator(".status")).to_contain_text("did not arrive")
    page.unroute(CLIP)
    expect(card.locator("video")).to_have_js_property("videoWidth", 48)
    expect(card.locator(".status")).to_be_empty()
    clips.clear()
    with page.expect_download() as download:
        button(card, "Download").click()
    assert Path(download.value.path()).read_bytes() == server.download(made) and not clips


def test_another_model_gets_its_own_form_and_its_images_outlast_a_reload(page):
    def picture_of(card):
        with page.expect_download() as download:
            button(card, "Download").click()
        return Path(download.value.path()).read_bytes()

    page.locator("#prompt").fill("a green square moving up")
    change_answers(page, MODELS, as_image_model)
    expect(page.locator("#model")).to_have_text("stills")
    expect(page.locator("[name=num_frames], [name=input_reference]")).to_have_count(0)
    expect(page.locator("#prompt")).to_have_value("a green square moving up")

    fill(page, {"seed": 2**62 + 1, "num_inference_steps": 2, "width": 48, "height": 32})
    button(page, "Generate").click()
    cards = page.locator("#finished li")
    expect(cards).to_have_count(1)
    page.reload()
    expect(cards.locator("img")).to_have_js_property("naturalWidth", 48)
    expect(cards.locator(".details")).to_have_text(f"seed {2**62 + 1}")
    button(cards, "Use these settings").click()
    button(page, "Generate").click()
    expect(cards).to_have_count(2)
    assert picture_of(cards.first) == picture_of(cards.last)

    button(cards.first, "Delete").click()
    expect(cards).to_have_count(1)
    change_answers(page, MODELS, lambda card: (as_image_model(card), card["fields"]["flow_shift"].update(default=9)))
    page.reload()
    expect(cards).to_have_count(1)
    button(cards, "Use these settings").click()
    expect(page.locator("#form-note")).to_have_text("The result may differ: the server's defaults have changed since.")


def test_image_requests_wait_their_turn_can_be_cancelled_and_leave_a_card_if_they_are_cut(page):
    change_answers(page, MODELS, as_image_model)
    expect(page.locator("#model")).to_have_text("stills")
    sent = hang(page, re.compile("/v1/images/"))
    button(page, "Generate").click()
    choose(page, "a.png", "image")
    button(page, "Generate").click()
    expect(page.locator("#queue .status")).to_have_text(["running", "waiting"])
    wait_for(page, lambda: sent)
    assert len(sent) == 1
    button(page, "Cancel").first.click()
    wait_for(page, lambda: len(sent) == 2)
    assert sent[1].request.url.endswith("/edits")
    sent[1].abort()
    expect(page.locator("#finished .error")).to_have_text("The server cannot be reached.")
    expect(page.locator("#finished .inputs")).to_have_text("Image: a.png")


def test_the_card_gives_the_limit_on_images_and_no_help_about_flags(server):
    fields = server.client.models.retrieve("built-in").fields
    assert fields["input_reference"]["maxItems"] == 1
    assert not re.search("--|printed|Repeat it", json.dumps(fields))


@pytest.mark.parametrize(
    ("name", "most"),
    [("FluxImg2ImgPipeline", 1), ("FluxControlImg2ImgPipeline", 2), ("QwenImageEditPlusPipeline", None)],
)
def test_how_many_images_a_pipeline_takes(name, most):
    arguments = inspect.signature(getattr(diffusers, name).__call__).parameters
    assert most_files(types.SimpleNamespace(name=name, argument_defaults=arguments), "image_path") == most
