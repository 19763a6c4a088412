// This file converts the plain structs of the training API. From Python they come as objects with
// attributes of the same names, and to Python they go as dicts.
#pragma once

#include <type_traits>

#include "bindings/conversions.h"
#include "common/text.h"
#include "rankherd/models.h"

namespace rankherd {

// Each specialization calls `visit` with the name of each field and a reference to it.
template <class T>
struct Record : std::false_type {};

#define RH_FIELD(name) visit(#name, record.name)
#define RH_RECORD(Type, ...)                                            \
  template <>                                                           \
  struct Record<Type> : std::true_type {                                \
    static void Visit(auto& record, const auto& visit) { __VA_ARGS__; } \
  }

RH_RECORD(PromptImage, RH_FIELD(start), RH_FIELD(rows), RH_FIELD(columns), RH_FIELD(pixels));
RH_RECORD(Prompt, RH_FIELD(row), RH_FIELD(tokens), RH_FIELD(answer), RH_FIELD(source),
          RH_FIELD(context_json), RH_FIELD(images));
RH_RECORD(Prefix, RH_FIELD(tokens), RH_FIELD(images));
RH_RECORD(Completion, RH_FIELD(prompt), RH_FIELD(number), RH_FIELD(weight_version),
          RH_FIELD(tokens), RH_FIELD(logprobs), RH_FIELD(stopped), RH_FIELD(stop_string),
          RH_FIELD(episode));
// Its sequences only go to Python, because the rewards do not read them.
RH_RECORD(Episode, RH_FIELD(messages_json), RH_FIELD(reply), RH_FIELD(context_json),
          RH_FIELD(turns), RH_FIELD(tool_calls), RH_FIELD(tool_errors), RH_FIELD(reward),
          RH_FIELD(reward_name), RH_FIELD(failure));
RH_RECORD(Score, RH_FIELD(total), RH_FIELD(figures), RH_FIELD(failure), RH_FIELD(text),
          RH_FIELD(notes));
RH_RECORD(Sequence, RH_FIELD(tokens), RH_FIELD(mask), RH_FIELD(weights), RH_FIELD(advantages),
          RH_FIELD(old_logprobs), RH_FIELD(ref_logprobs), RH_FIELD(rollout_logprobs),
          RH_FIELD(old_values), RH_FIELD(returns));
RH_RECORD(Sampling, RH_FIELD(samples_per_prompt), RH_FIELD(max_new_tokens), RH_FIELD(temperature),
          RH_FIELD(top_p), RH_FIELD(top_k), RH_FIELD(min_p), RH_FIELD(ignore_eos), RH_FIELD(stop),
          RH_FIELD(round), RH_FIELD(conversation));
RH_RECORD(Loss, RH_FIELD(temperature), RH_FIELD(objective), RH_FIELD(clip_low), RH_FIELD(clip_high),
          RH_FIELD(dual_clip), RH_FIELD(kl_coef), RH_FIELD(entropy_coef), RH_FIELD(importance_cap));
RH_RECORD(BackwardResult, RH_FIELD(pg_loss), RH_FIELD(kl_loss), RH_FIELD(clip_fraction),
          RH_FIELD(ppo_kl), RH_FIELD(entropy), RH_FIELD(logprobs));
RH_RECORD(ValueLossResult, RH_FIELD(loss), RH_FIELD(clip_fraction));
RH_RECORD(UpdateResult, RH_FIELD(lr), RH_FIELD(grad_norm), RH_FIELD(skipped));

#undef RH_RECORD
#undef RH_FIELD

template <class T>
concept IsRecordList = Record<typename T::value_type>::value;

// Every string goes to Python as bytes, since an image's pixels are one.
template <class T>
nb::object ToPython(const T& value) {
  if constexpr (Record<T>::value) {
    nb::dict fields;
    Record<T>::Visit(value,
                     [&](const char* name, const auto& field) { fields[name] = ToPython(field); });
    return fields;
  } else if constexpr (IsRecordList<T>) {
    nb::list items;
    for (const auto& item : value) items.append(ToPython(item));
    return items;
  } else if constexpr (std::is_same_v<T, std::shared_ptr<const Episode>>) {
    if (value == nullptr) return nb::none();
    nb::object fields = ToPython(*value);
    fields["sequences"] = ToPython(value->sequences);
    for (size_t i = 0; i < value->sequences.size(); ++i)
      fields["sequences"][i]["prefix"] = ToPython(*value->sequences[i].prefix);
    return fields;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return nb::bytes(value.data(), value.size());
  } else {
    return nb::cast(value);
  }
}

// Raises a TypeError that names the field `name` if `object` has the wrong type.
template <class T>
T FromPython(nb::handle object, const char* name = "") {
  T value = {};
  if constexpr (Record<T>::value) {
    Record<T>::Visit(value, [&]<class Field>(const char* own, Field& field) {
      field = FromPython<Field>(object.attr(own), own);
    });
  } else if constexpr (IsRecordList<T>) {
    for (const nb::handle item : object) value.push_back(FromPython<typename T::value_type>(item));
  } else if constexpr (std::is_same_v<T, std::shared_ptr<const Episode>>) {
    if (!object.is_none()) value = std::make_shared<const Episode>(FromPython<Episode>(object));
  } else {
    if constexpr (std::is_same_v<T, std::string>) {
      if (nb::isinstance<nb::bytes>(object)) return PayloadOf(object);
    }
    if (!nb::try_cast(object, value)) {
      const std::string shown = std::string(nb::repr(object).c_str()).substr(0, 80);
      throw nb::type_error(absl::StrCat("`", name, "` cannot be ", ValidUtf8(shown)).c_str());
    }
  }
  return value;
}

}  // namespace rankherd
