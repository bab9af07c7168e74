// The rollout viewer. What a model or a user wrote enters the page only as text nodes.
"use strict";

const GROUPS_A_PAGE = 20;
const FILES_KEPT = 40;
const FILES_AHEAD = 8;
const ENDINGS = {
  answered: "answered",
  done: "ended by the environment",
  turns: "out of turns",
  tokens: "cut off",
  lost: "lost",
};

const [form, status, results, more] = ["controls", "status", "results", "more"].map((id) => document.getElementById(id));
const files = new Map();
const waiting = new Map();
let site;
let latestDrawing = 0;
let isTyping = false;

// Each data file calls this.
function arrived(key, data) {
  waiting.get(key)(data);
  waiting.delete(key);
}

function load(key) {
  const file = files.get(key) ?? new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: `data/${key}.js` });
    waiting.set(key, resolve);
    script.onload = () => script.remove();
    script.onerror = () => reject(new Error("A file of this page is missing. Run `grpoflow view` again, and reload."));
    document.head.append(script);
  });
  files.delete(key);
  files.set(key, file);
  const oldest = files.keys().next().value;
  if (files.size > FILES_KEPT && !waiting.has(oldest)) files.delete(oldest);
  return file;
}

function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

function count(number, what) {
  return `${number.toLocaleString("en")} ${what}${number === 1 ? "" : "s"}`;
}

function button(text, onclick) {
  return Object.assign(element("button", text), { type: "button", onclick });
}

function offer(name, options, wanted) {
  const select = form.elements[name];
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => String(value) === wanted)) select.value = wanted;
}

// The address holds all choices, so that Back works and a view can be bookmarked.
function readAddress() {
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  offer("run", site.runs.map((run, at) => [at, run.name]), wanted.run);
  const run = site.runs[form.elements.run.value];
  form.elements.view.value = wanted.view ?? "samples";
  form.elements.split.value = wanted.split ?? run.steps[0]?.split ?? "train";
  const steps = run.steps.filter((one) => one.split === form.elements.split.value).reverse();
  const numbers = steps.map((one) => [one.step, one.step]);
  offer("step", [...numbers.slice(0, 1), ["all", "all steps"], ...numbers.slice(1)], wanted.step);
  offer("set", [["", "all"], ...(steps[0]?.sets ?? []).map((name) => [name, name])], wanted.set);
  offer("ending", [["", "any"], ...Object.entries(ENDINGS)], wanted.ending);
  for (const input of form.querySelectorAll("input")) {
    if (input.type === "checkbox") input.checked = input.name in wanted;
    else if (!isTyping && input.value !== (wanted[input.name] ?? "")) input.value = wanted[input.name] ?? "";
  }
  const choice = Object.fromEntries(new FormData(form));
  for (const part of form.querySelectorAll(".samples, .curves")) part.hidden = !part.classList.contains(choice.view);
  return { choice, run, steps: steps.filter((one) => ["all", String(one.step)].includes(choice.step)).reverse() };
}

function go(choice) {
  location.hash = new URLSearchParams(Object.entries(choice).filter(([, value]) => value !== ""));
}

function matcher(choice) {
  const within = (value, low, high) =>
    (low === "" || (value !== null && value >= Number(low))) && (high === "" || (value !== null && value <= Number(high)));
  const pattern = choice.search && new RegExp(choice.search.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "i");
  const has = (...texts) => texts.some((text) => text && pattern.test(text));
  return (group) => {
    if ((choice.set && group.set !== choice.set) || (choice.problem && group.problem !== Number(choice.problem))) return [];
    const isFound = !pattern || has(group.prompt, group.answer);
    return group.completions.filter((one) =>
      within(one.reward, choice.minReward, choice.maxReward)
      && within(one.length, choice.minLength, choice.maxLength)
      && (!choice.ending || one.ending === choice.ending)
      && (isFound || one.turns.some((turn) => has(turn.text, turn.reasoning, ...(turn.calls ?? [])))));
  };
}

function conversation(completion, search) {
  return completion.turns.map((turn) => {
    const reasoning = turn.reasoning && element(
      "details",
      element("summary", `Reasoning, ${turn.reasoning.length.toLocaleString("en")} characters`),
      element("pre", turn.reasoning),
    );
    if (reasoning && search) reasoning.open = turn.reasoning.toLowerCase().includes(search.toLowerCase());
    return element(
      turn.role === "assistant" ? "div.turn.assistant" : "div.turn",
      completion.turns.length > 1 && element("div.role", turn.name ? `${turn.role}: ${turn.name}` : turn.role),
      reasoning,
      turn.text && element("pre", turn.text),
      ...(turn.calls ?? []).map((call) => element("pre.call", call)),
    );
  });
}

async function shadedTokens(completion, step, run) {
  const [file, vocabulary] = await Promise.all([load(`${step.key}-tokens`), run.vocabulary && load(run.vocabulary)]);
  const bytes = (name) => Uint8Array.from(atob(file[name]), (character) => character.charCodeAt(0)).buffer;
  file.arrays ??= [new Int32Array(bytes("completion_ids")), new Float32Array(bytes("logprobs")), new Uint8Array(bytes("loss_mask"))];
  const [ids, logprobs, mask] = file.arrays;
  const text = element("pre");
  const decoder = new TextDecoder(); // A character can take several tokens, which are then given as bytes.
  for (let at = completion.span[0]; at < completion.span[1]; at++) {
    const known = vocabulary?.[ids[at]] ?? `[${ids[at]}]`;
    const piece = typeof known === "string" ? decoder.decode() + known : decoder.decode(Uint8Array.from(known), { stream: true });
    const token = element(mask[at] ? "span.token" : "span.observed", piece);
    if (mask[at]) {
      token.style.background = `rgb(234 88 12 / ${Math.min(-logprobs[at] / 8, 0.7)})`;
      token.title = `${(100 * Math.exp(logprobs[at])).toPrecision(3)}%, log-probability ${logprobs[at].toFixed(2)}`;
    }
    text.append(token);
  }
  return text;
}

// Tokens are drawn when their completion comes into sight, as a page can have millions of them.
const comingIntoSight = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    comingIntoSight.unobserve(target);
    target.drawTokens().then((tokens) => target.replaceChildren(tokens), complain);
  }
});

function completionCard(completion, mean, step, { choice, run }) {
  const { reward, length, ending, reasons } = completion;
  const side = reward === null || Math.abs(reward - mean) < 1e-9 ? "" : reward > mean ? ".above" : ".below";
  const body = element("div.body", ...conversation(completion, choice.search));
  if (choice.shade && step.hasLogprobs) comingIntoSight.observe(Object.assign(body, { drawTokens: () => shadedTokens(completion, step, run) }));
  return element(
    `article.completion${side}`,
    element("b", reward === null ? reasons.length > 0 && "No reward " : `Reward ${Number(reward.toPrecision(4))} `),
    element("span.faint", `(${count(length, "token")}, ${ENDINGS[ending]})`),
    ...reasons.map((reason) => element("div.reasons.faint", reason)),
    body,
  );
}

function groupCard({ step, group, matching }, state) {
  const rewards = group.completions.map((one) => one.reward).filter((reward) => reward !== null);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  const cards = (completions) => completions.map((one) => completionCard(one, mean, step, state));
  const completions = element("div.completions", ...cards(matching));
  const { run, split, shade = "" } = state.choice;
  const whole = matching.length < group.completions.length && button("Show the whole group", () => {
    completions.replaceChildren(...cards(group.completions));
    whole.remove();
  });
  return element(
    "section.group",
    element(
      "header",
      element("b", [`Step ${step.step}`, group.set, `prompt ${group.problem}`].filter(Boolean).join(", ")),
      rewards.length > 0 && element("span.faint", `mean reward ${Number(mean.toPrecision(4))}`),
      button("This prompt across steps", () => go({ run, split, shade, step: "all", problem: group.problem, numbering: step.numbering })),
      whole,
      shade && !step.hasLogprobs && element("span.faint", "Given replies have no probabilities to shade by."),
    ),
    element("div.prompt", group.system && element("pre.faint", `system: ${group.system}`), element("pre", group.prompt)),
    group.answer !== null && element("pre.prompt.faint", `Reference: ${group.answer}`),
    completions,
  );
}

// Goes through the chosen steps a file at a time. It keeps only the page that it shows, and counts the rest.
async function drawSamples(state, drawing, skipped = 0) {
  const { choice } = state;
  const steps = state.steps.filter((one) =>
    (!choice.problem || one.problems.includes(Number(choice.problem)))
    && (!choice.numbering || one.numbering === Number(choice.numbering)));
  const matches = matcher(choice);
  let [groups, completions] = [0, 0];
  more.hidden = true;
  for (const [at, step] of steps.entries()) {
    const [own] = steps.slice(at, at + FILES_AHEAD).map((one) => load(one.key));
    const loaded = await own;
    if (drawing !== latestDrawing) return;
    for (const group of loaded) {
      const matching = matches(group);
      if (matching.length === 0) continue;
      if (groups >= skipped && groups < skipped + GROUPS_A_PAGE) results.append(groupCard({ step, group, matching }, state));
      groups += 1;
      completions += matching.length;
    }
    status.textContent = `Looking through step ${step.step}…`;
  }
  status.textContent = state.steps.length ? `${count(completions, "completion")} in ${count(groups, "group")}.` : "This run has no such samples yet.";
  more.hidden = groups <= skipped + GROUPS_A_PAGE;
  more.onclick = () => drawSamples(state, drawing, skipped + GROUPS_A_PAGE).catch(complain);
}

function drawCurves({ choice }) {
  const chosen = Object.entries(site.curves).filter(([key]) => key.includes(choice.metric));
  // grpoflow has drawn these pictures itself, and has escaped the names in them.
  const picture = (svg) => new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
  results.append(element("div.charts", ...chosen.map(([key, svg]) => element("div", element("h3", key), picture(svg)))));
  status.textContent = `${chosen.length} of ${Object.keys(site.curves).length} metrics, by step.`;
  more.hidden = true;
}

function draw() {
  const state = readAddress();
  latestDrawing += 1;
  comingIntoSight.disconnect();
  results.replaceChildren();
  status.textContent = "Loading…";
  if (state.choice.view === "curves") drawCurves(state);
  else drawSamples(state, latestDrawing).catch(complain);
}

function complain(error) {
  status.textContent = error.message;
}

let pause;
form.oninput = ({ target }) => {
  if (["run", "split", "problem"].includes(target.name)) form.elements.numbering.value = ""; // It belonged to one prompt.
  clearTimeout(pause);
  isTyping = true;
  pause = setTimeout(() => {
    isTyping = false;
    go(Object.fromEntries(new FormData(form)));
  }, target.matches("select, [type=checkbox]") ? 0 : 300);
};
form.onsubmit = (event) => event.preventDefault();
load("runs").then((loaded) => {
  site = loaded;
  window.onhashchange = draw;
  draw();
}, complain);
