// Where the time goes: the waterfall, and the slowest frames.

import { h, ago, count, percent, time } from './dom.js';

const phases = [
  ['capture', 'from the capture time until the source sent it'],
  ['producer', "through the producer's stages"],
  ['credit', 'waiting for a slot in the consumer'],
  ['transfer', 'on the link, with any staging copies'],
  ['queue', "waiting for the consumer's first stage"],
  ['hold', "in the consumer's stages, until the slot was released"],
];

export function waterfall(stream, end) {
  const heading = note => h('div.heading', h('h2', 'Where the time goes'), h('span.note', note));
  if (!end.phases_us) {
    return [heading(''), h('p.blank', end.role === 'producer' ? 'Choose a consumer to see its phases.' : 'No recent frames.')];
  }
  const stagesOf = { producer: stream.producer?.stages, hold: end.stages };
  const rows = phases.flatMap(([name, meaning]) => [
    { name, phase: name, meaning, times: end.phases_us[name] ?? { p50: 0, p99: 0 } },
    ...(stagesOf[name] ?? []).filter(stage => !stage.source).map(stage => ({ name: stage.name, phase: name, stage, times: stage })),
  ]);
  const columns = ['p50', 'p99'].map(quantile => {
    let phaseStart = 0, phaseEnd = 0, stageEnd = 0;
    const bars = rows.map(row => {
      const length = Math.max(row.times[quantile], 0), start = row.stage ? stageEnd : phaseEnd;
      if (row.stage?.side) return { start: phaseStart, length }; // it runs beside the other stages
      if (row.stage) stageEnd += length;
      else [phaseStart, stageEnd, phaseEnd] = [phaseEnd, phaseEnd, phaseEnd + length];
      return { start, length };
    });
    return { quantile, bars, scale: 100 / (Math.max(...bars.map(bar => bar.start + bar.length)) || 1) };
  });
  const { phase, stage } = end.bottleneck ?? {};
  return [
    heading(clock(end)),
    h('table.waterfall',
      h('colgroup', h('col'), columns.map(() => [h('col.time'), h('col')])),
      h('thead', h('tr', h('th'), columns.map(({ quantile }) => h('th', { colspan: 2 }, quantile)))),
      h('tbody', rows.map((row, i) => h('tr', { class: `${row.stage ? 'stage' : ''} ${row.phase === phase && row.stage?.name === stage ? 'worst' : ''}` },
        h('th', { title: row.meaning ?? about(row.stage) }, row.name, row.stage && tags(row.stage) && h('small', tags(row.stage))),
        columns.map(({ quantile, bars, scale }) => [
          h('td.time', time(row.times[quantile])),
          h('td.track', h('div', h('span.bar', { class: row.phase, style: `left:${bars[i].start * scale}%;width:${bars[i].length * scale}%` }))),
        ]))))),
  ];
}

function tags(stage) {
  return [stage.gpu && 'GPU', stage.workers > 1 && `×${stage.workers}`, stage.side && 'side', stage.error && 'failed'].filter(Boolean).join(' ');
}

function about(stage) {
  const drops = Object.entries(stage.dropped ?? {}).map(([cause, n]) => `${count(n)} ${cause}`);
  const facts = [`${percent(stage.busy)} busy`, stage.age_us && `frames are ${time(stage.age_us.p50)} old`, ...drops, stage.error];
  return `${stage.name}: ${facts.filter(Boolean).join(', ')}`;
}

function clock(end) {
  if (!end.clock) return 'the offset between the clocks is unknown';
  if (!end.clock.error_us) return 'last 10 s · one clock';
  return `last 10 s · clocks ${time(Math.abs(end.clock.offset_us))} apart, corrected to ± ${time(end.clock.error_us)}`;
}

export function slowest(end, traces) {
  const frames = (end.slowest ?? []).slice(0, 6);
  const longest = Math.max(...frames.map(frame => frame.total_us));
  return [
    h('div.heading', h('h2', 'Slowest frames of the last minute'),
      h('span.legend', phases.map(([name]) => h('span.key', { class: name }, name)))),
    !frames.length ? h('p.blank', 'None.') : h('table.slowest',
      h('colgroup', h('col.number'), h('col.number'), h('col.number'), h('col'), h('col.trace')),
      h('thead', h('tr', h('th', 'Frame'), h('th', 'When'), h('th', { colspan: 2 }, 'From capture to release'), h('th', 'Trace'))),
      h('tbody', frames.map(frame => h('tr',
        h('td', frame.sequence),
        h('td.note', ago(frame.age_seconds + (end.silent_seconds ?? 0))),
        h('td.time', time(frame.total_us)),
        h('td', h('div.stack', phases.map(([name], i) => h('span', {
          class: name, title: `${name} ${time(frame.phases_us[i])}`, style: `width:${100 * Math.max(frame.phases_us[i], 0) / longest}%`,
        })))),
        h('td.trace', trace(frame.trace_id, traces)))))),
  ];
}

function trace(id, traces) {
  if (!id) return h('span.note', { title: 'Set OTEL_EXPORTER_OTLP_ENDPOINT for the consumer and its producer.' }, 'not traced');
  if (!traces) return h('code', id);
  return h('a', { href: traces.replaceAll('{id}', encodeURIComponent(id)), target: '_blank', rel: 'noreferrer' }, h('code', id));
}
