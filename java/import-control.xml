<?xml version="1.0"?>
<!DOCTYPE import-control PUBLIC "-//Checkstyle//DTD ImportControl Configuration 1.4//EN"
    "https://checkstyle.org/dtds/import_control_1_4.dtd">
<!-- Imports among the internal packages point downwards, in the order of this file. -->
<import-control pkg="dev.trainbridge" strategyOnMismatch="allowed">
  <subpackage name="djl">
    <!-- These are static functions on arrays. -->
    <allow class="dev.trainbridge.nn.(Activation|core.Linear|norm.Dropout|norm.LayerNorm)" regex="true"/>
    <disallow pkg="dev.trainbridge.(nn|training|internal.training)" regex="true"/>
    <disallow class="dev.trainbridge.Model"/>
  </subpackage>
  <subpackage name="internal" strategyOnMismatch="disallowed">
    <allow pkg="(java|javax|org.w3c)" regex="true"/>
    <allow pkg="dev.trainbridge.internal" exact-match="true"/>
    <!-- The words for arrays, devices and failures, which both faces and the runtime use. -->
    <allow pkg="dev.trainbridge.(ndarray|engine)" regex="true"/>
    <allow class="dev.trainbridge.Device"/>

    <!-- What serves our own face alone. -->
    <subpackage name="(launch|smoke|training)" regex="true">
      <disallow pkg="dev.trainbridge.internal.(launch|smoke)" regex="true"/>
      <allow pkg="dev.trainbridge"/>
    </subpackage>
    <subpackage name="(data|params|search)" regex="true">
      <disallow pkg="dev.trainbridge.internal.(launch|smoke|training)" regex="true"/>
      <disallow pkg="dev.trainbridge.internal.(data|params|search)" regex="true"/>
      <allow pkg="dev.trainbridge"/>
    </subpackage>

    <!-- The runtime, which knows no block, model, trainer or data set of either face. -->
    <subpackage name="fit">
      <allow pkg="dev.trainbridge.internal.(session|array|remote|files)" regex="true"/>
    </subpackage>
    <subpackage name="session">
      <allow pkg="dev.trainbridge.internal.(ops|array|remote|bridge)" regex="true"/>
    </subpackage>
    <subpackage name="ops">
      <allow pkg="dev.trainbridge.internal.(array|bridge)" regex="true"/>
    </subpackage>
    <subpackage name="array">
      <allow pkg="dev.trainbridge.internal.(remote|bridge)" regex="true"/>
    </subpackage>
    <subpackage name="remote">
      <allow pkg="dev.trainbridge.internal.(bridge|files)" regex="true"/>
    </subpackage>
    <subpackage name="bridge">
      <allow pkg="dev.trainbridge.internal.(install)" regex="true"/>
    </subpackage>
    <subpackage name="install">
      <allow pkg="dev.trainbridge.internal.(files)" regex="true"/>
    </subpackage>
  </subpackage>
</import-control>
