(() => {
  "use strict";
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const labels = data.steps.map((step) => step.label);
  const detailed = Object.keys(data.details).map(Number).sort((a, b) => a - b);
  const COLOURS = { rollout: "#d9dee5", llm: "#3572c6", tool: "#e8912d", reward: "#2f9e6e" };
  let shown = [];

  // The run's text is untrusted. It enters the page only here, as text nodes.
  function element(tag, text, className) {
    const node = document.createElement(tag);
    node.textContent = text;
    if (className) node.className = className;
    return node;
  }
  const number = (value) => (typeof value === "number" ? String(+value.toPrecision(3)) : (value ?? "none"));
  const tooltip = (trigger, describe) => ({ trigger, confine: true, formatter: (point) => element("div", describe(point)) });
  const grid = { left: 12, right: 24, top: 34, bottom: 24, containLabel: true };
  const stepAxis = { type: "category", data: labels, name: "step", nameLocation: "middle", nameGap: 24 };

  function chart(id, options) {
    const instance = echarts.init(byId(id));
    instance.setOption({ animation: false, grid, ...options });
    addEventListener("resize", () => instance.resize());
    return instance;
  }

  function showGroup(group, scroll) {
    const rollouts = shown.filter((rollout) => rollout.group === group);
    byId("group").value = group;
    byId("group-note").textContent = `Step ${labels[byId("step").value]}, ${rollouts.length} rollouts.`;
    byId("transcripts").replaceChildren(...rollouts.map(card));
    if (scroll) byId("group-section").scrollIntoView({ block: "nearest" });
  }

  function card(rollout) {
    const node = element("article", "", "rollout");
    const facts = Object.entries({ advantage: rollout.advantage, ...rollout.parts })
      .filter(([, value]) => value !== null)
      .map(([name, value]) => `${name} ${number(value)}`);
    node.append(
      element("h3", `Rollout ${rollout.rollout_n ?? ""}: reward ${number(rollout.reward)}`),
      element("p", [...facts, `${number(rollout.end - rollout.start)} s`, rollout.outcome, rollout.trace_id.slice(0, 12)].join(" · "), "note"),
      ...rollout.failures.map((failure) => element("div", failure, "failure")),
    );
    for (const [role, text] of rollout.messages) {
      const message = element("div", text, "message");
      message.dataset.role = role;
      message.prepend(element("b", role));
      node.append(message);
    }
    return node;
  }

  function showMissing(what, position) {
    byId("transcripts").replaceChildren();
    byId("group-note").textContent = `${what} has no transcripts in this report. Run: otel-rollout report --step ${labels[position].split(" ").pop()}`;
    byId("group-section").scrollIntoView({ block: "nearest" });
  }

  function showStep(position, sample, scroll) {
    if (!data.details[position]) return showMissing(`Step ${labels[position]}`, position);
    shown = [...data.details[position]].sort((a, b) => (a.rollout_n ?? 0) - (b.rollout_n ?? 0));
    byId("step").value = position;
    const groups = new Map(shown.map((rollout) => [rollout.group, rollout.sample]));
    byId("group").replaceChildren(...[...groups].map(([group, name]) => new Option(name, group)));
    const total = data.steps[position].rollouts;
    const part = shown.length < total ? ` This step shows ${shown.length} of ${total} rollouts, the slowest and worst groups.` : "";
    const which = detailed.length === data.step_count ? "All steps have detail." : `Steps with detail: ${detailed.map((i) => labels[i]).join(", ")}.`;
    byId("detail-note").textContent = `Slowest on top. ${which}${part}`;
    drawSwimlane();
    const worst = shown.reduce((low, rollout) => ((rollout.reward ?? Infinity) < (low.reward ?? Infinity) ? rollout : low));
    const chosen = sample === undefined ? worst : shown.find((rollout) => rollout.sample === sample);
    if (chosen) showGroup(chosen.group, scroll);
    else showMissing(`Sample ${sample}`, position);
  }

  let lanes = [];
  const swimlane = chart("swimlane", {});
  function drawSwimlane() {
    lanes = [...shown].sort((a, b) => a.end - b.end);
    const bars = (kind) =>
      lanes.flatMap((rollout, lane) =>
        (kind === "rollout" ? [[kind, "rollout", rollout.start, rollout.end]] : rollout.bars)
          .filter((bar) => bar[0] === kind)
          .map(([, name, start, end]) => ({ name, value: [lane, start, end] })));
    const renderItem = (_, api) => {
      const [x, y] = api.coord([api.value(1), api.value(0)]);
      const height = Math.max(api.size([0, 1])[1] * 0.75, 1);
      const width = Math.max(api.coord([api.value(2), 0])[0] - x, 1);
      return { type: "rect", shape: { x, y: y - height / 2, width, height }, style: { fill: api.visual("color") } };
    };
    const name = (rollout) => `${rollout.sample} / ${rollout.rollout_n ?? ""}`;
    swimlane.setOption({
      animation: false,
      grid,
      legend: {},
      tooltip: tooltip("item", (p) => `${name(lanes[p.value[0]])}: ${p.name}, ${number(p.value[2] - p.value[1])} s`),
      xAxis: { type: "value", name: "seconds", nameLocation: "middle", nameGap: 24 },
      yAxis: { type: "category", data: lanes.map(name), axisLabel: { fontSize: 10 } },
      dataZoom: [{ type: "inside", yAxisIndex: 0, zoomOnMouseWheel: "ctrl" }],
      series: Object.entries(COLOURS).map(([kind, color]) => (
        { type: "custom", name: kind, color, renderItem, encode: { x: [1, 2], y: 0 }, data: bars(kind) })),
    }, true);
  }
  swimlane.on("click", (point) => showGroup(lanes[point.value[0]].group, true));

  // A click anywhere in a step's column counts, since a point on a line is hard to hit.
  function opensSteps(instance) {
    instance.getZr().on("click", ({ offsetX, offsetY }) => {
      if (instance.containPixel("grid", [offsetX, offsetY])) {
        showStep(instance.convertFromPixel({ gridIndex: 0 }, [offsetX, offsetY])[0], undefined, true);
      }
    });
  }

  const series = (pick) => data.steps.map((step) => (step.reward_mean === null ? null : pick(step)));
  const band = { type: "line", stack: "spread", stackStrategy: "all", symbol: "none", lineStyle: { width: 0 }, silent: true };
  const extreme = { type: "line", symbol: "none", color: "#9aa5b1", lineStyle: { type: "dotted", width: 1 } };
  opensSteps(chart("reward", {
    tooltip: tooltip("axis", ([{ dataIndex }]) => {
      const step = data.steps[dataIndex];
      return `step ${step.label}: ${number(step.reward_mean)} ± ${number(step.reward_std)}, from ${number(step.reward_min)} to ${number(step.reward_max)}`;
    }),
    xAxis: stepAxis,
    yAxis: { type: "value", scale: true },
    series: [
      { ...band, data: series((step) => step.reward_mean - (step.reward_std ?? 0)) },
      { ...band, data: series((step) => 2 * (step.reward_std ?? 0)), areaStyle: { color: COLOURS.llm, opacity: 0.15 } },
      { ...extreme, data: series((step) => step.reward_min) },
      { ...extreme, data: series((step) => step.reward_max) },
      { type: "line", color: COLOURS.llm, data: series((step) => step.reward_mean) },
    ],
  }));

  const hasPhases = Object.keys(data.phases).length > 0;
  const phases = hasPhases ? data.phases : { step: data.steps.map((step) => step.duration_s) };
  opensSteps(chart("phases", {
    legend: { type: "scroll" },
    tooltip: tooltip("axis", (points) => points.map((point) => `${point.seriesName} ${number(point.value)} s`).join(", ")),
    xAxis: stepAxis,
    yAxis: { type: "value" },
    series: Object.entries(phases).map(([name, seconds]) => ({ type: "bar", stack: "time", name, data: seconds })),
  }));

  const heat = data.heat_map;
  const rewards = heat.cells.map((cell) => cell[2]);
  chart("heat", {
    grid: { ...grid, top: 8, right: 70 },
    tooltip: tooltip("item", ({ value }) => `sample ${heat.prompts[value[1]]}, step ${labels[value[0]]}: ${number(value[2])}`),
    xAxis: stepAxis,
    yAxis: { type: "category", data: heat.prompts, inverse: true, axisLabel: { fontSize: 10 } },
    visualMap: {
      min: rewards.reduce((a, b) => Math.min(a, b), rewards[0] ?? 0),
      max: rewards.reduce((a, b) => Math.max(a, b), rewards[0] ?? 1),
      precision: 2, calculable: true, right: 0, top: "middle", inRange: { color: ["#c2410c", "#f6e8c3", "#1d5fa8"] },
    },
    series: [{ type: "heatmap", data: heat.cells, progressive: 0 }],
  }).on("click", ({ value }) => showStep(value[0], heat.prompts[value[1]], true));

  document.title = byId("title").textContent = `Run ${data.run_id}`;
  byId("verdicts").append(...(data.verdicts.length ? data.verdicts : ["Nothing stands out."]).map((text) => element("li", text)));
  const thinned = labels.length < data.step_count ? ` ${labels.length} of ${data.step_count} steps are drawn.` : "";
  byId("reward-note").textContent = `Mean, one standard deviation, and the extremes. Click any chart for transcripts.${thinned}`;
  byId("phases-note").textContent = hasPhases ? "Seconds in each outermost phase." : "This run has no phases, so these are whole steps, in seconds.";
  byId("heat-note").textContent = `Each group's mean, hardest prompt on top: ${heat.prompts.length} of ${heat.prompt_count} prompts.`;
  byId("step").append(...detailed.map((position) => new Option(labels[position], position)));
  byId("step").addEventListener("change", (event) => showStep(Number(event.target.value)));
  byId("group").addEventListener("change", (event) => showGroup(event.target.value));
  if (detailed.length) showStep(detailed.at(-1));
})();
