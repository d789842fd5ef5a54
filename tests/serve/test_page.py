"""The page, in headless Chromium, against a real server that has a key."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serve.support import KEY, QUICK, SLOW, png

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no browser is installed; install Debian's chromium package")
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    """At a phone's width. It must raise no error, and ask nothing of any other host."""
    page, errors, urls = browser.new_page(viewport={"width": 360, "height": 740}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert not errors and all(url.startswith((f"{server.url}/", "blob:", "data:")) for url in urls)


def give_key(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("the keyboard cannot reach it")


def test_by_keyboard_from_the_key_to_a_clip_that_plays_and_is_made_again(page, server):
    give_key(page, "wrong")
    expect(page.get_by_text("That key was not accepted")).to_be_visible()
    give_key(page)
    expect(page.locator("#prompt")).to_be_focused()
    tab_to(page, page.get_by_label("Prompts that this model knows"))
    page.keyboard.press("ArrowDown")
    prompt = page.locator("#prompt").input_value()
    tab_to(page, page.get_by_text("Settings", exact=True))
    page.keyboard.press("Enter")
    for label, text in {
        "seed": str(2**62 + 1),
        "num frames": "5",
        "num inference steps": "2",
        "LoRA style": "0.5",
    }.items():
        tab_to(page, page.get_by_label(label))
        page.keyboard.type(text)
    tab_to(page, page.get_by_role("button", name="Generate"))
    page.keyboard.press("Enter")

    video = page.locator("#finished video")
    played = video.evaluate("async video => (await video.play(), [video.videoWidth, video.duration])")
    assert played == [80, pytest.approx(5 / 16, abs=0.01)]
    page.reload()
    page.get_by_role("button", name="Use these settings").press("Enter")
    page.keyboard.press("Control+Enter")
    expect(video).to_have_count(2)
    first, second = server.client.videos.list()
    assert (first.prompt, first.seed, first.settings["loras"]) == (prompt, 2**62 + 1, [{"name": "style", "scale": 0.5}])
    assert server.download(first) == server.download(second)


def test_a_dropped_image_an_error_progress_and_cancelling_and_a_prompt_stays_text(page, server):
    markup = "<img src=x onerror=alert(1)><b>" + "w" * 150
    server.create(SLOW, prompt=markup)
    give_key(page)
    expect(page.locator("#queue .prompt")).to_have_text(markup)
    expect(page.locator("#queue progress")).not_to_have_attribute("value", "0")
    assert page.locator("#queue b, #queue img").count() == 0
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#queue li")).to_have_count(0)

    make = """bytes => {
        const dropped = new DataTransfer();
        dropped.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
        return dropped;
    }"""
    page.locator(".drop").first.dispatch_event("drop", {"dataTransfer": page.evaluate_handle(make, list(png()))})
    expect(page.locator(".drop img").first).to_be_visible()
    page.get_by_text("Settings", exact=True).click()
    for name, value in (QUICK | {"num_frames": 6, "width": 48, "height": 32}).items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#error")).to_contain_text("num_frames must be 1 more than a multiple of 4")
    page.locator("[name=num_frames]").fill("5")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#finished video")).to_have_count(1)
    (made,) = server.client.videos.list()
    expected = server.create(prompt=made.prompt, input_reference=("a.png", png()))
    assert server.download(made) == server.download(server.finished(expected))
