// The open conversation.

import { chatModels } from "../lmsp/api.js";
import { persist, poll } from "../lmsp/patience.js";
import { cancel, isActive, taskIdOf } from "../lmsp/tasks.js";
import { iconButton } from "../ui/controls.js";
import { fill, h, isolated } from "../ui/dom.js";
import { confirmed } from "../ui/feedback.js";
import { Composer } from "./composer.js";
import { questionOf } from "./conversations.js";
import { TurnView } from "./turn.js";

const NEAR_THE_END = 48;

export async function showChat(app, screen, conversationId) {
  const { conversations } = app;
  const { signal } = screen;
  const load = () =>
    Promise.all([conversationId ? conversations.turnsOf(conversationId) : [], chatModels()]);
  const [turns, models] = await persist(load, signal);
  if (conversationId && !turns.length) {
    location.replace("#chat");
    throw new Error("That conversation was deleted or has expired.");
  }

  const views = [];
  const transcript = h("div", { className: "transcript" });
  const scroller = h("div", { className: "scroller", tabIndex: 0 }, transcript);
  Object.assign(scroller, { role: "region", ariaLabel: "Conversation" });
  const scrollToEnd = keepAtEnd(scroller, transcript, signal);
  const composer = new Composer(conversationId, {
    send: (question) => ask(views.length, question),
    stop: () => cancel(taskIdOf(views.at(-1).turn.id)),
  });

  /** Asks in the place of the turn at `index`, which may be the next. */
  async function ask(index, question, settings) {
    const { conversation, title } = views[0]?.turn.request.metadata ?? {};
    const metadata = index === 0 && conversation && { metadata: { conversation, title } };
    const all = { model: composer.model, ...metadata, ...settings };
    const turn = await conversations.ask(views[index - 1]?.turn, question, all, signal);
    for (const { node } of views.splice(index)) node.remove();
    add(turn);
    scrollToEnd();
    composer.focus();
  }

  function add(turn) {
    const index = views.length;
    const view = new TurnView(turn, (settings) => ask(index, questionOf(turn), settings));
    if (index === 0) {
      transcript.replaceChildren();
      becomeConversation(turn.request.metadata);
    }
    views.push(view);
    transcript.append(view.node);
    if (isActive(turn.response)) {
      composer.answering = true;
      view.stream(signal).finally(() => (composer.answering = false));
    }
  }

  function becomeConversation({ conversation, title }) {
    const erase = async () => {
      if (!(await confirmed("Delete this conversation?", "It is erased from the box.", "Delete")))
        return;
      await conversations.erase(conversation);
      location.replace("#chat");
    };
    composer.conversationId = conversation;
    screen.setAddress(`#chat/${conversation}`);
    screen.setTitle(title, iconButton("trash", "Delete this conversation", erase));
  }

  function offer(available) {
    composer.offer(available, turns.at(-1)?.response.model);
    if (!views.length) fill(transcript, welcome(app, available));
  }

  screen.setTitle("New chat");
  screen.show(scroller, composer.node);
  turns.forEach(add);
  offer(models);
  composer.focus();
  // The first model may still be on its way.
  if (!models.length) poll(async () => composer.model || offer(await chatModels()), signal);
}

function welcome({ description, isAdmin }, models) {
  const advice = isAdmin
    ? h("a", { href: "#box" }, "Pull a model")
    : "Ask an admin of this box to pull one.";
  const [heading, ...text] = models.length
    ? ["What is on your mind?", "You are talking to ", isolated(description.service.name), "."]
    : ["No model can chat yet", advice];
  return h(
    "div",
    { className: "welcome" },
    h("img", { src: "static/icon.svg", alt: "" }),
    h("h2", {}, heading),
    h("p", {}, text),
  );
}

/** Follows growing content, unless the reader has scrolled up. Returns a way to go back down. */
function keepAtEnd(scroller, content, signal) {
  let following = true;
  let lastTop = 0;
  const scrollToEnd = () => {
    following = true;
    scroller.scrollTop = scroller.scrollHeight;
  };
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    const nearTheEnd = scrollHeight - scrollTop - clientHeight < NEAR_THE_END;
    following = nearTheEnd || (following && scrollTop >= lastTop);
    lastTop = scrollTop;
  };
  const observer = new ResizeObserver(() => following && scrollToEnd());
  observer.observe(content);
  observer.observe(scroller);
  signal.addEventListener("abort", () => observer.disconnect());
  return scrollToEnd;
}
